"""The steps that bring a fault about, in words."""

from collections.abc import Iterator
from itertools import groupby

from canary.judge.results import Need
from canary.render.rehearsed import Case
from canary.sending.rehearsal import Sent, Together

_MOST_STEPS = 6
_HANG_UPS = {
    "upload": "during the upload",
    "prefill": "before the first token",
    "decode": "after the first token",
}


def steps_of(case: Case) -> list[str]:
    """From a rehearsal of the finding's own experiment, up to its first trial."""
    lab = case.rehearse(Need("trial", 1, case.failed.request.layout))
    at_once = {
        id(sent): group.at_once
        for group in lab.actions
        if isinstance(group, Together)
        for job in group.jobs
        for sent in job
    }
    first = next((n for n, sent in enumerate(lab.sent) if _is_tested(sent)), len(lab.sent) - 1)
    before = list(_preparations(lab.sent[:first], at_once))[-_MOST_STEPS:]
    trial = lab.sent[first]
    together = at_once.get(id(trial), 1)
    when = f", with {together - 1:,} more under way" if together > 1 else ""
    label = "" if case.experiment.tokens else f" The case is: {case.experiment.label}."
    return [*before, f"Send the sample request below{_under(trial)}{when}.{label}"]


def _is_tested(sent: Sent) -> bool:
    return sent.seen.request.role in ("trial", "probe")


def _under(sent: Sent) -> str:
    return ", under the second key" * bool(sent.seen.request.account)


def _preparations(sent: list[Sent], at_once: dict[int, int]) -> Iterator[str]:
    def kind(each: Sent) -> tuple[object, ...]:
        return each.call.route, each.call.hang_up, each.call.expects, each.call.tokens.bit_length()

    for _, alike in groupby(sent, kind):
        first, *rest = alike
        call = first.call
        if call.route:
            yield f"{call.route.method} {call.route.path.partition('<')[0]}{_under(first)}."
            continue
        what = f"{len(rest) + 1:,} requests" if rest else "a request"
        said = f"Send {what} of about {call.tokens:,} tokens, {'each ' * bool(rest)}"
        said += "with six random words of its own"
        if call.hang_up:
            said += f", and hang up {_HANG_UPS[call.hang_up]}"
        elif call.expects == "nothing":
            said += f", and max_tokens {call.max_tokens}"
        elif call.expects == "refusal":
            said += ", that is refused"
        yield said + (
            ", without waiting for the answers."
            if id(first) in at_once and call.expects != "nothing"
            else "."
        )
