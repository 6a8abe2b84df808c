"""The steps that bring a fault about, in words."""

import re
from collections.abc import Iterator
from itertools import groupby

from canary.checks.generated.conditions import described
from canary.checks.generated.interruptions import Interruptions
from canary.common.text import listed
from canary.judge.results import FollowUp
from canary.model.call import Call, Route
from canary.model.events import TRIAL_ROLES
from canary.report.replay import Replay
from canary.scanning.dry_run import DryRun, Sent, Together

_MOST_STEPS = 6  # before the trial; the earliest are dropped, so that the list can be followed
_HANG_UPS = {
    "upload": "during the upload",
    "prefill": "before the first token",
    "decode": "after the first token",
}


def steps_of(replay: Replay) -> list[str]:
    """Returns instructions for bringing a finding's fault about by hand, a step at a time.

    They come from a dry run of its check, up to the first request that could show the fault.
    """
    lab = replay.send_for_script(FollowUp("trial", 1, replay.failed.request.layout))
    at_once = _concurrency(lab)
    first = next((n for n, sent in enumerate(lab.sent) if is_a_trial(sent)), len(lab.sent) - 1)
    trial = lab.sent[first]
    needed = [sent for sent in lab.sent[:first] if _is_needed(sent, trial)]
    steps = list(_preparations(needed, trial, at_once))[-_MOST_STEPS:]
    steps.append(_trial_step(replay, trial, at_once.get(id(trial), 1)))
    if replay.needs_a_bystander:
        steps.append("As soon as that is refused, send a short, plain request as another tenant.")
    if interruptions := replay.interruptions:
        steps.append(_after_a_restart(interruptions))
    return steps


def _after_a_restart(interruptions: Interruptions) -> str:
    """Returns the instruction to repeat the hang-ups and refusals that went before the fault."""
    actions = [f"hang up on a request {_HANG_UPS[phase]}" for phase in interruptions.hang_ups]
    actions += [f"send a request {described(each)}" for each in interruptions.refused]
    return (
        "If a newly started engine does not show the fault, it may need damage that earlier "
        f"requests left. Then first {listed(actions, most=len(actions))}, a few times each."
    )


def is_a_trial(sent: Sent) -> bool:
    """Returns whether this request is one that is judged, and not a setup or a control."""
    return sent.seen.request.role in TRIAL_ROLES


def request_line(route: Route) -> str:
    """Returns a route's method and path, with ID for the id of a stored object."""
    return f"{route.method} {re.sub(r'<r[0-9]+>', 'ID', route.path)}"


def _concurrency(lab: DryRun) -> dict[int, int]:
    """Maps the `id()` of each request that is sent in a group to how many run at once in it."""
    return {
        id(sent): group.at_once
        for group in lab.actions
        if isinstance(group, Together)
        for job in group.jobs
        for sent in job
    }


def _is_needed(sent: Sent, trial: Sent) -> bool:
    """Returns whether an earlier request helps to bring about the fault that `trial` tests for.

    For a stored object, only its creation does. Otherwise all do but the check's own controls (role
    "match"), which only help to judge, unless `trial` repeats or continues one.
    """
    request = sent.seen.request
    if trial.call.route:
        return request.purpose == "create"
    return request.role != "match" or sent.seen is trial.seen.follows


def _trial_step(replay: Replay, trial: Sent, at_once: int) -> str:
    """Returns the instruction to send the request that shows the fault.

    `at_once` is how many requests are under way then, itself included.
    """
    step = "Send the sample request below"
    if trial.seen.request.account:
        step += ", under the second key"
    if at_once > 1:
        step += f", with {at_once - 1:,} more under way"
    if replay.experiment.tokens:
        return f"{step}."
    return f"{step}. The case is: {replay.experiment.label}."


def _preparations(sent: list[Sent], trial: Sent, at_once: dict[int, int]) -> Iterator[str]:
    """Yields an instruction for each series of like requests that comes before `trial`.

    `trial` is the request that shows the fault. `at_once` has the `id()` of each request that is
    sent concurrently with others.
    """

    def kind(each: Sent) -> tuple[object, ...]:
        """Returns what like requests share. Their lengths need agree only to a power of two."""
        call = each.call
        is_followed = each.seen is trial.seen.follows
        return is_followed, call.route, call.hang_up, call.expects, call.tokens.bit_length()

    for _, group in groupby(sent, kind):
        alike = list(group)
        call = alike[0].call
        if call.route:
            yield f"Store six random words with {request_line(call.route)}. ID is the answer's id."
            continue
        step = _what_to_send(alike, trial) + _how_it_ends(call)
        if id(alike[0]) in at_once and call.expects != "nothing":
            step += ", without waiting for the answers"
        yield f"{step}."


def _what_to_send(alike: list[Sent], trial: Sent) -> str:
    """Returns the opening of the instruction to send these like requests.

    If `trial`, the request that shows the fault, repeats or continues the first of them, it points
    to the report's sample request.
    """
    first = alike[0]
    if first.seen is trial.seen.follows:
        step = "Send the sample request below"
        if first.call.canaries != trial.call.canaries:
            step += ", with six other random words"
        if trial.seen.request.account:
            step += ", under the first key"
        return step
    length = f"of about {first.call.tokens:,} tokens"
    if len(alike) > 1:
        return f"Send {len(alike):,} requests {length}, each with six random words of its own"
    return f"Send a request {length}, with six random words of its own"


def _how_it_ends(call: Call) -> str:
    """Returns a clause for a call that is hung up on, cut short or refused. Others need none."""
    if call.hang_up:
        return f", and hang up {_HANG_UPS[call.hang_up]}"
    if call.expects == "nothing":
        return f", and max_tokens {call.max_tokens}"
    if call.expects == "refusal":
        return ", that is refused"
    return ""
