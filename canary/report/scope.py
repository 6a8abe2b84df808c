"""The sentences of a `Summary` on what a run tested, what it could have missed, and what not."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from canary.common import plugins
from canary.common.text import counted, listed, percent
from canary.config.options import DEFAULT_PROBE
from canary.judge import coverage, installed, retest
from canary.judge.coverage import Coverage, caps_met
from canary.model.events import GENERATE, Obstacle
from canary.report.details import span
from canary.report.judged import Judged
from canary.report.wording import capitalised
from canary.scanning.planning.probe import families_of

_GENERATED = "generated traffic"  # the family
_OPTIONS = {  # that add a family which no probe runs by itself
    "your own request": "--request FILE",
    "variants": "--variant",
}
_NOT_LISTED_AS_ABSENT = ("plain", "overflow")  # one is in every run; one has a gap of its own
_MOST_UNDECIDED = 2  # experiments whose wrong answers a screen mentions, so that it stays short


class Gap(NamedTuple):
    """Something that a run did not test."""

    text: str  # completes "Not tested: ...", with the option that would test it
    is_over_budget: bool = False  # only the budget kept it out


def tested(run: Judged) -> list[str]:
    """Returns a paragraph on what passed, and one on how rare a fault could have been missed.

    Either is left out if it is empty.
    """
    passed = [row for row in run.verdict.coverage if row.status in ("sound", "accepted")]
    paragraphs = [" ".join(_what_passed(run, passed)), _power(passed)]
    return [paragraph for paragraph in paragraphs if paragraph]


def _what_passed(run: Judged, passed: list[Coverage]) -> Iterator[str]:
    """Yields sentences on the lengths and the checks that passed, and on what that shows."""
    if lengths := _lengths(passed):
        yield lengths
    families = (row.family for row in passed if not row.tokens)
    if topics := list(dict.fromkeys(map(installed.topic_of, families))):
        names = listed(topics, most=len(topics))
        yield f"Also {names}." if lengths else f"{capitalised(names)}."
    if _GENERATED in topics and run.verdict.generated:
        yield f"That met {run.verdict.generated[-1].shares}."
    if run.history.start.options.get("echo_only"):
        yield "This shows only that each prompt's last line was read (--echo-only)."
    if loss := _shortest_loss(run):
        yield loss


def _lengths(passed: list[Coverage]) -> str | None:
    """Returns a sentence on the lengths that were read, and those that were rightly refused."""
    read = _lengths_with("read", passed)
    refused = _lengths_with("refused", passed)
    if read and refused:
        return f"Prompts of {read} tokens were read, and of {refused} rightly refused."
    if read:
        return f"Prompts of {read} tokens were read."
    if refused:
        return f"Prompts of {refused} tokens were rightly refused."
    return None


def _lengths_with(outcome: str, rows: list[Coverage]) -> str | None:
    """Returns the range of the lengths at which some trial had this outcome."""
    lengths = [row.tokens for row in rows if row.tokens and outcome in row.outcomes]
    return span(min(lengths), max(lengths)) if lengths else None


def _shortest_loss(run: Judged) -> str | None:
    """Returns a sentence on how much of a prompt the engine could have dropped unnoticed.

    That rests on markers, facts spread through a prompt that the model must list. Where they could
    not be used, it says why. It is None if there is nothing to say.
    """
    if seen := run.verdict.sensitivity:
        return f"Any {seen.span:,} lost tokens in a row would show, up to {seen.up_to:,} tokens."
    listing = run.history.listing
    if not listing or (listing.markers and not listing.longest):
        return None
    why = "The budget had no room for" if listing.is_untried else "The model cannot list"
    return f"{why} markers, so under a third of a prompt could be lost unseen."


def _power(passed: list[Coverage]) -> str | None:
    """Returns how rare a fault could be missed: at the best-tested length, and in other checks.

    Of lengths that were tested equally well it gives the longest, and of the checks the weakest.
    """
    lengths = [(row.sees, row.tokens) for row in passed if row.tokens and row.sees]
    clauses = []
    if lengths:
        rate, tokens = min(lengths, key=lambda each: (each[0], -each[1]))
        clauses.append(f"under {percent(rate)} of requests at {tokens:,} tokens")
    if weakest := _weakest_rate(passed):
        where = "in" if lengths else "of requests in"
        clauses.append(f"under {percent(weakest)} {where} the weakest check")
    if not clauses:
        return None
    rates = ", or ".join(clauses)
    return f"A fault could be missed if it strikes {rates}. More --trials find rarer ones."


def _weakest_rate(passed: list[Coverage]) -> float | None:
    """Returns the highest rate of faults that any experiment, other than a length, could miss."""
    return max((row.sees for row in passed if row.sees and not row.tokens), default=None)


def not_tested(run: Judged) -> list[Gap]:
    """Returns what the run left untested, the gravest first."""
    over_budget = _held_back(run, "budget", "a larger --budget")
    lesser = [
        *_topics(run.history.start.skipped, "--skip"),
        *_held_back(run, "option", "ruled out by an option; -v"),
        *caps_met(run.judge),
        *_put_down_to_the_model(run),
        *(gap for each in run.verdict.generated for gap in each.gaps),
        *_never_asked_for(run),
        *_absent_checks(run),
        *_other_streaming_mode(run),
        *_impossible(run),
    ]
    return [
        *map(Gap, plugins.broken()),
        *map(Gap, _absent_replicas(run)),
        *(Gap(text, is_over_budget=True) for text in over_budget),
        *map(Gap, lesser),
    ]


def _absent_replicas(run: Judged) -> Iterator[str]:
    """Yields the gap of a run of `verify` in which a faulty replica never answered."""
    if absent := retest.absent_replicas(run.judge.run):
        yield f"the faulty {listed(absent, most=2)}, which no longer answers (its own URL)"


def _held_back(run: Judged, obstacle: Obstacle, remark: str) -> Iterator[str]:
    """Yields one "Not tested" entry for all the steps that `obstacle` cut short or kept out.

    `remark` follows their topics, in brackets.
    """
    history = run.history
    steps = [history.steps[skip.step] for skip in history.skipped if skip.obstacle == obstacle]
    return _topics(steps, remark)


def _topics(steps: Sequence[str], remark: str) -> Iterator[str]:
    """Yields one gap that names the topics of all these steps, unless they have none."""
    if names := list(dict.fromkeys(filter(None, map(installed.topic_of_step, steps)))):
        yield f"{listed(names, most=len(names))} ({remark})"


def _put_down_to_the_model(run: Judged) -> list[str]:
    """Returns "Not tested" entries for experiments whose wrong answers may be the model's own.

    Only the first few are given, so that the screen stays short.
    """
    gaps = [
        f"whether the model or the engine spoilt some answers to {experiment.label} (-v)"
        for experiment, undecided in run.judge.doubts()
        if any(each.is_put_down_to_the_model for each in undecided)
    ]
    return gaps[:_MOST_UNDECIDED]


def _has_lengths(run: Judged) -> bool:
    """Returns whether any of the run's experiments is about a length."""
    return any(row.tokens for row in run.verdict.coverage)


def _never_asked_for(run: Judged) -> Iterator[str]:
    """Yields "Not tested" entries for long prompts, a second account and other replicas.

    Each comes only if the run had none, and names the option that would add it.
    """
    start = run.history.start
    if start.op == GENERATE:
        if not _has_lengths(run) and "overflow" not in start.skipped:
            yield "long prompts (--probe overflow)"
        if start.accounts == 1:
            yield "a second account (--key-env twice)"
    if not run.verdict.replicas:
        yield "other replicas (--replicas, --replica-header)"


def _absent_checks(run: Judged) -> list[str]:
    """Returns "Not tested" entries for the installed checks that the run's probe does not have.

    There is one entry for each option that would add some of them.
    """
    topics_by_option: dict[str, list[str]] = {}
    by_default = families_of(DEFAULT_PROBE)
    for family in coverage.absent_families(run.history):
        if family not in _NOT_LISTED_AS_ABSENT:
            probe = DEFAULT_PROBE if family in by_default else "full"
            option = _OPTIONS.get(family, f"--probe {probe}")
            topics_by_option.setdefault(option, []).append(installed.topic_of(family))
    return [f"{listed(topics, most=3)} ({option})" for option, topics in topics_by_option.items()]


def _other_streaming_mode(run: Judged) -> Iterator[str]:
    """Yields a "Not tested" entry for the mode that the run did not use: streamed, or not.

    A run that streamed gets one only if it tested prompt lengths.
    """
    if run.history.start.op != GENERATE:
        return
    if not run.history.streams:
        yield "streams (--stream)"
    elif _has_lengths(run):
        yield "unstreamed long prompts (--no-stream)"


def _impossible(run: Judged) -> Iterator[str]:
    """Yields "Not tested" entries for what the API or the model could not do.

    Whole checks are named, and single cases are only counted.
    """
    history, verdict = run.history, run.verdict
    steps = [history.steps[skip.step] for skip in history.skipped if not skip.obstacle]
    not_applicable = {each.name for each in verdict.checks if each.end == "not applicable"}
    whole_checks = [step for step in steps if step in not_applicable]
    yield from _topics(whole_checks, "the API or the model could not; -v")
    refused = sum(len(each.refused) for each in verdict.generated)
    if cases := len(steps) - len(whole_checks) + refused:
        yield f"{counted(cases, 'case')} that the API or the model could not do (-v)"
