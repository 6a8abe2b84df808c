"""The sentences of a `Summary` on what a run was about, what happened, and what to do now."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from canary.common.text import counted, listed, seconds
from canary.judge import losses
from canary.judge.monitors.speed import Speed
from canary.judge.replicas import ReplicaRow
from canary.judge.retest import absent_replicas, is_cleared
from canary.judge.verdict import containment
from canary.report.details import span
from canary.report.diagnosis import Finder
from canary.report.judged import Judged

_MOST_NAMES = 4  # replicas that one sentence names; the rest are counted
_LONGEST_NAMES = 48  # characters, about half a line; a longer list of replicas is only counted
_NOW = {
    "served": "is answered rightly",
    "refused": "is refused",
    "leaked": "still leaks",
    "faulty": "is still faulty",
    "hung": "hangs",
    "failed": "gets an error",
    "not tested": "was not tested",
}


class Importance(IntEnum):
    """How much a fact is needed. A screen that is too long drops the least important first."""

    DETAIL = 1
    PROOF = 2
    ESSENTIAL = 3


class Fact(NamedTuple):
    """One paragraph of the account of what happened."""

    text: str
    importance: Importance


def subject(run: Judged) -> str:
    """Returns what the verdict is about, as in "llama at URL, replica a: fixed".

    Where some replicas are faulty, only those are named.
    """
    verdict = run.verdict
    faulty = [row.name for row in verdict.replicas if row.status == "faulty"]
    names = faulty or [row.name for row in verdict.replicas]
    text = f"{verdict.model or 'the model'} at {verdict.url}"
    if names:
        text += f", {_replicas(names, with_a_noun=True)}"
    outcome = _outcome(run)
    return f"{text}: {outcome}" if outcome else text


def _replicas(names: Sequence[str], *, with_a_noun: bool = False) -> str:
    """Returns the names of some replicas, or only how many they are if the names are long.

    `with_a_noun` puts "replica" or "replicas" before the names.
    """
    text = listed(names, most=_MOST_NAMES)
    are_several = len(names) > 1
    if are_several and len(text) > _LONGEST_NAMES:
        return counted(len(names), "replica")
    if not with_a_noun:
        return text
    return f"replicas {text}" if are_several else f"replica {text}"


def _outcome(run: Judged) -> str | None:
    """Returns the clause that ends a report's headline, such as "no fault was found" or "fixed".

    Only a clean run has one, or a run of `verify` in which the fault showed again.
    """
    retest = run.history.start.retest
    is_clean = run.verdict.verdict == "clean"
    if not retest:
        return "no fault was found" if is_clean else None
    if is_clean:
        return _how_far_fixed(run, retest.replicas)
    outcomes = {row.after for row in run.verdict.verification}
    if "leaked" in outcomes:
        return "it still leaks"
    return "not fixed" if "faulty" in outcomes else None


def _how_far_fixed(run: Judged, faulty_replicas: Sequence[str]) -> str:
    """Returns what a clean run of `verify` has shown, as a clause.

    It is "fixed" only if no replica that was faulty is missing, and enough trials passed.
    """
    if absent_replicas(run.judge.run):
        return "the replicas that now answer passed"
    if not is_cleared(run.judge):
        return "the fault did not show, in too few trials to call it fixed"
    return f"fixed on {_replicas(faulty_replicas)}" if faulty_replicas else "fixed"


def do_now(run: Judged) -> list[str]:
    """Returns what the reader should do: contain the fault, follow it up, and what is safe."""
    verdict = run.verdict
    if not verdict.findings:
        return [verdict.next_step]
    finding = verdict.findings[0]
    follow_up = (
        "Tell your security team, and keep the logs." if finding.leaks else finding.next_step
    )
    advice = [*_how_to_contain(run), follow_up]
    if run.judge.faults and (others := _other_replicas(run)):
        advice.append(others)
    return advice


def _how_to_contain(run: Judged) -> Iterator[str]:
    """Yields what to block or take out of service, if anything, to stop the first finding."""
    verdict = run.verdict
    if run.judge.faults and (remedies := containment(verdict.replicas, verdict.safe_tokens)):
        yield f"{capitalised(remedies)}."
        if verdict.safe_tokens:
            yield "That limit counts the whole prompt, as the engine's prompt_tokens does."
    elif verdict.findings[0].leaks:
        yield "Take the model out of service: no limit on length was shown to stop this."


def _other_replicas(run: Judged) -> str:
    """Returns which replicas passed, and which could not be judged. It may be empty."""
    sound = [row for row in run.verdict.replicas if row.status == "sound"]
    undecided = [row.name for row in run.verdict.replicas if row.status == "undecided"]
    sentences = [_passed(sound)] if sound else []
    if undecided:
        sentences.append(f"{_replicas(undecided)} could not be judged.")
    return " ".join(sentences)


def _passed(replicas: list[ReplicaRow]) -> str:
    """Returns a sentence that these replicas passed, up to the length that all of them read."""
    edge = min(row.edge or 0 for row in replicas)
    up_to = f", up to {edge:,} tokens" if edge else ""
    return f"{_replicas([row.name for row in replicas])} passed{up_to}."


def what_happened(run: Judged, finder: Finder | None, cause: str | None) -> list[Fact]:
    """Returns the account of a run that did not pass: the fault, its evidence and its cause."""
    reason = " ".join(filter(None, [run.verdict.reason, _faulty_lengths(run)]))
    facts = [Fact(text, Importance.ESSENTIAL) for text in (*before_and_after(run), reason)]
    if finder:
        text = f"The check `{finder.check}` found it ({finder.case})."
        facts.append(Fact(text, Importance.ESSENTIAL))
    if run.leaks:
        facts += _first_leak(run)
    with_losses = next((finding for finding in run.verdict.findings if finding.losses), None)
    if with_losses and with_losses is not run.verdict.findings[0]:  # the reason tells of that one
        facts.append(Fact(losses.described(with_losses.losses), Importance.DETAIL))
    if cause:
        facts.append(Fact(f"Likely cause (inferred): {cause}", Importance.ESSENTIAL))
    return facts


def before_and_after(run: Judged) -> list[str]:
    """Returns what has become of the cases that `verify` repeated.

    Cases that came out alike share a sentence, and so do replicas.
    """
    sentences = []
    for change, names in _replicas_by_change(run).items():
        if not names:
            sentences.append(capitalised(change))
        elif set(names) <= set(absent_replicas(run.judge.run)):
            sentences.append(f"In place of {_replicas(names)}, {change}")
        else:
            sentences.append(f"On {_replicas(names)}, {change}")
    return sentences


def _replicas_by_change(run: Judged) -> dict[str, list[str]]:
    """Maps each "X leaked before, and now ..." to the replicas that it is true of, if any."""
    alike: dict[tuple[str | None, str, str], list[str]] = {}
    for row in run.verdict.verification:
        case = (
            f"a prompt of {row.tokens:,} tokens" if row.tokens else f"the case ({row.experiment})"
        )
        alike.setdefault((row.replica, row.before, row.after), []).append(case)
    replicas: dict[str, list[str]] = {}
    for (replica, before, after), cases in alike.items():
        was = "leaked" if before == "leaked" else f"was {before}"
        change = f"{' or '.join(cases)} {was} before, and now {_NOW[after]}."
        names = replicas.setdefault(change, [])
        if replica:
            names.append(replica)
    return replicas


def _faulty_lengths(run: Judged) -> str | None:
    """Returns the lengths at which a leak showed. Any other finding's message gives its own."""
    if not run.verdict.window or not run.leaks:
        return None
    return f"Prompts of {span(*run.verdict.window)} tokens showed the fault."


def _first_leak(run: Judged) -> Iterator[Fact]:
    """Yields who sent the first leaked canary and who got it, and what else is known of that."""
    leak = run.leaks[0]
    owner, receiver = leak.owner, leak.receiver
    sender = f"Request {owner.request}"
    if owner.run != receiver.run:
        sender += f" of run {owner.run}"
    yield Fact(
        f'{sender} sent the random words "{leak.seen}"; request {receiver.request} got them back.',
        Importance.PROOF,
    )
    seen = run.judge.run.observations[receiver.request]
    if run.judge.run.monitor(Speed).is_too_fast(seen) and (baseline := run.baseline_for(seen)):
        yield Fact(
            f"That answer came too soon: after {seconds(seen.response.first_token or 0)}, where "
            f"reading even {baseline.tokens:,} tokens takes {seconds(baseline.seconds)}.",
            Importance.DETAIL,
        )
    if run.history.start.accounts == 1:
        yield Fact(
            "Assume that it crosses accounts; with one key, that could not be tested.",
            Importance.DETAIL,
        )


def also_found(run: Judged) -> list[str]:
    """Returns a sentence that names the findings after the first, or nothing if there are none."""
    codes = [finding.code for finding in run.verdict.findings[1:]]
    return [f"Also found: {listed(codes)} (-v)."] if codes else []


def leak_not_ruled_out(tested: Sequence[str]) -> str:
    """Returns the caveat of a run that neither passed nor found a fault, with what it did test."""
    so_far = f" Tested so far: {tested[0]}" if tested else ""
    return f"A leak is not ruled out.{so_far}"


def cost(run: Judged) -> str:
    """Returns what the run took, as in "40 requests, 9,000 tokens, 3.0 s"."""
    verdict = run.verdict
    served = verdict.tokens_sent + verdict.tokens_generated - verdict.tokens_refused
    tokens = f"{served:,} tokens"
    if verdict.tokens_refused:
        tokens += f" served and {verdict.tokens_refused:,} refused"
    if verdict.cost is not None:
        tokens += f" (${verdict.cost:,.2f}, or up to ${verdict.most_cost:,.2f} at tiered prices)"
    return f"{counted(verdict.requests, 'request')}, {tokens}, {seconds(verdict.seconds)}"


def capitalised(text: str) -> str:
    """Returns the text with a capital first letter. Unlike `str.capitalize`, it lowers no other."""
    return text[:1].upper() + text[1:]
