"""The steps that bring a fault about, in words."""

import re
from collections.abc import Iterator
from itertools import groupby

from canary.judge.results import FollowUp
from canary.model.call import Route
from canary.report.replay import Replay
from canary.scanning.dry_run import Sent, Together

_MOST_STEPS = 6
_HANG_UPS = {
    "upload": "during the upload",
    "prefill": "before the first token",
    "decode": "after the first token",
}


def steps_of(replay: Replay) -> list[str]:
    """From a rehearsal of the finding's own experiment, up to its first trial."""
    lab = replay.send_for_script(FollowUp("trial", 1, replay.failed.request.layout))
    at_once = {
        id(sent): group.at_once
        for group in lab.actions
        if isinstance(group, Together)
        for job in group.jobs
        for sent in job
    }
    first = next((n for n, sent in enumerate(lab.sent) if _is_tested(sent)), len(lab.sent) - 1)
    trial = lab.sent[first]
    needed = [sent for sent in lab.sent[:first] if _is_needed(sent, trial)]
    before = list(_preparations(needed, trial, at_once))[-_MOST_STEPS:]
    together = at_once.get(id(trial), 1)
    when = f", with {together - 1:,} more under way" if together > 1 else ""
    label = "" if replay.experiment.tokens else f" The case is: {replay.experiment.label}."
    steps = [*before, f"Send the sample request below{_under(trial)}{when}.{label}"]
    if replay.needs_a_bystander:
        steps.append("As soon as that is refused, send a short, plain request as another tenant.")
    return steps


def _is_tested(sent: Sent) -> bool:
    return sent.seen.request.role in ("trial", "probe")


def _is_needed(sent: Sent, trial: Sent) -> bool:
    """Controls, and the owner's own use of a stored object, only help to judge."""
    request = sent.seen.request
    if trial.call.route:
        return request.purpose == "create"
    return request.role != "match" or sent.seen is trial.seen.follows


def request_line(route: Route) -> str:
    return f"{route.method} {re.sub(r'<r[0-9]+>', 'ID', route.path)}"


def _under(sent: Sent) -> str:
    return ", under the second key" * bool(sent.seen.request.account)


def _preparations(sent: list[Sent], trial: Sent, at_once: dict[int, int]) -> Iterator[str]:
    def kind(each: Sent) -> tuple[object, ...]:
        call = each.call
        is_followed = each.seen is trial.seen.follows
        return is_followed, call.route, call.hang_up, call.expects, call.tokens.bit_length()

    for _, alike in groupby(sent, kind):
        first, *rest = alike
        call = first.call
        if call.route:
            yield f"Store six random words with {request_line(call.route)}. ID is the answer's id."
            continue
        if first.seen is trial.seen.follows:
            said = "Send the sample request below"
            said += ", with six other random words" * (call.canaries != trial.call.canaries)
            said += ", under the first key" * bool(trial.seen.request.account)
        else:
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
