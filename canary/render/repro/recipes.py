"""Condenses the requests that led to a fault into a few recipes that a script can follow."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from canary.history.events import CALIBRATING, PLACES, USUAL, Request
from canary.history.evidence import Exchange
from canary.judging import limits
from canary.judging.reading import holds_own_canary, tally
from canary.render.judged import Judged

_FEWEST_ROUNDS = 4  # a race can be missed by a whole round, however many trials that holds
_ATTEMPTS_AT_A_PATTERN = 3
_TIMES_AS_MANY = 3  # trials as the run needed for each sign, since the fault may be rare


@dataclass(frozen=True)
class Recipe:
    like: Request  # one of the requests that it stands for
    role: Literal["setup", "trial", "control"]
    count: int
    tokens: tuple[int, int]  # the shortest and the longest
    follows: int | None = None  # the id of that recipe's `like`
    again: bool = False  # it sends the prompt that it follows, and not a new canary


@dataclass(frozen=True)
class Wave:
    at_once: int
    recipes: list[Recipe]


@dataclass(frozen=True)
class Sequence:
    waves: list[Wave]
    rounds: int
    controls: list[Wave]  # the trial again, without its trigger
    attempts: int = 1  # at all the rounds, as long as their signs decide nothing


def failure_of(run: Judged) -> Exchange:
    """The shortest answer that the first finding names. A probe goes before any other."""
    named = [run.evidence.exchanges[request] for request in run.verdict.findings[0].requests]
    failed = min(named, key=lambda each: (each.request.purpose != "probe", each.tokens))
    if len(failed.request.canaries) < len(PLACES):
        return failed
    # A `depth` trial of format 1 had three canaries. The first that missed is tried.
    missed = (place for n, place in enumerate(PLACES) if not holds_own_canary(failed, n))
    return replace(failed, request=replace(failed.request, layout=next(missed, PLACES[0])))


def sequence_for(run: Judged, failed: Exchange) -> Sequence:
    request, survey = failed.request, run.judge.survey
    if request.purpose in ("probe", "bisect"):
        return Sequence(_overflow(run, request), _FEWEST_ROUNDS, _controls(run, request))
    waves = _as_recorded(run, request)
    trials = survey.of_step(request.step, request.purpose, request.arm)
    signs = set(run.verdict.findings[0].requests) & {trial.request.id for trial in trials}
    each_round = sum(r.count for wave in waves for r in wave.recipes if r.role == "trial")
    wanted = max(12, _TIMES_AS_MANY * len(trials) / max(1, len(signs)) * (1 if run.leaks else 4))
    rounds = max(_FEWEST_ROUNDS, math.ceil(wanted / each_round))
    return Sequence(waves, rounds, _controls(run, request), _ATTEMPTS_AT_A_PATTERN)


def _one(request: Request, role: Literal["setup", "trial", "control"], count: int = 1) -> Recipe:
    return Recipe(request, role, count, (request.tokens, request.tokens))


def _overflow(run: Judged, failed: Request) -> list[Wave]:
    """A search sent much else. What counts is to fill the pages, and then to overflow."""
    survey, requests = run.judge.survey, run.evidence.requests
    edge = run.verdict.edge or survey.short
    planted = Counter(r.step for r in requests.values() if (r.purpose, r.tokens) == ("plant", edge))
    to_cover = math.ceil(limits.COVER * (survey.context or max(edge, failed.tokens)) / edge)
    fewest = min(request.max_tokens for request in requests.values())
    plant = replace(
        failed, id=0, purpose="plant", account=0, layout="quoted", tokens=edge, max_tokens=fewest
    )
    alike = [p for p in survey.at_length(failed.tokens) if p.request.layout == failed.layout]
    missed, replicas = tally(alike).events, survey.fleet.size
    for_a_rare_fault = _TIMES_AS_MANY * len(alike) / missed if 0 < missed < len(alike) else 1
    probes = max(2 * replicas if replicas > 1 else 1, math.ceil(for_a_rare_fault))
    donors = [_one(a.request, "setup", probes) for a in survey.of_step(failed.step, "prime")[:1]]
    return [
        Wave(1, [_one(plant, "setup", next(iter(planted.values()), to_cover))]),
        Wave(1, [*donors, _one(failed, "trial", probes)]),
    ]


def _as_recorded(run: Judged, failed: Request) -> list[Wave]:
    """From the request that the failed one follows, or whose canary it got, to the failure."""
    evidence = run.evidence
    sent = [
        failed if request.id == failed.id else request
        for request in evidence.requests.values()
        if request.step == failed.step and request.id in evidence.exchanges
        if request.purpose not in CALIBRATING or request.canaries
        if evidence.exchanges[request.id].response.outcome != "busy"
    ]
    owners = [leak.owner.request for leak in run.leaks if leak.receiver.request == failed.id]
    near = [owner for owner in owners if owner > failed.id - 16]
    first = failed.follows or min([*near, failed.id])
    groups = [
        (group, at_once)
        for group, at_once in _overlapping(run, sent)
        if group[-1].id >= first and group[0].id <= failed.id
    ]
    leaders: dict[int, int] = {}
    return [Wave(n, list(_recipes(run, group, failed, leaders))) for group, n in _joined(groups)]


def _overlapping(run: Judged, sent: list[Request]) -> Iterator[tuple[list[Request], int]]:
    """Stretches in which some request was always under way, each with the most at once."""
    group: list[Request] = []
    ends: list[float] = []
    most = 0
    for request in sent:
        if not (ends := [end for end in ends if end > request.at]) and group:
            yield group, most
            group, most = [], 0
        group.append(request)
        ends.append(run.evidence.exchanges[request.id].response.at)
        most = max(most, len(ends))
    yield group, most


def _joined(groups: list[tuple[list[Request], int]]) -> list[tuple[list[Request], int]]:
    """Stretches in a row that serve one purpose are one wave."""
    joined: list[tuple[list[Request], int]] = []
    for group, at_once in groups:
        if joined and {r.purpose for r in joined[-1][0]} == {r.purpose for r in group}:
            earlier, most = joined.pop()
            joined.append((earlier + group, max(most, at_once)))
        else:
            joined.append((group, at_once))
    return joined


def _recipes(
    run: Judged, group: list[Request], failed: Request, leaders: dict[int, int]
) -> Iterator[Recipe]:
    """`leaders` gives, for each request so far, the one that stands for its recipe."""
    alike: dict[object, list[Request]] = {}
    for each in group:
        shape = (each.purpose, each.layout, each.carrier, each.tools, each.common, each.manner)
        # Where one request follows another, it matters whether the key is the same.
        key = each.account if each.follows or each.id == failed.follows else None
        members = alike.setdefault((shape, key, leaders.get(each.follows or 0)), [])
        members.append(each)
        leaders[each.id] = members[0].id
    for members in alike.values():
        first, lengths = members[0], [each.tokens for each in members]
        source = run.evidence.requests.get(first.follows or 0)
        yield Recipe(
            replace(first, max_tokens=max(each.max_tokens for each in members)),
            "trial" if first.purpose == failed.purpose else "setup",
            len(members),
            (min(lengths), max(lengths)),
            leaders.get(first.follows or 0),
            again=source is not None and source.canaries == first.canaries,
        )


def _controls(run: Judged, failed: Request) -> list[Wave]:
    source = run.evidence.requests.get(failed.follows or 0)
    if not source or failed.expects == "canary":
        tokens = min(failed.tokens, run.judge.survey.short)
        manner = failed.manner if failed.carrier else USUAL
        short = replace(failed, tokens=tokens, common=None, manner=manner)
        return [Wave(1, [_one(short, "control")])]
    # Another limit takes the same prompt past a response cache. A variant needs a new prompt.
    uncached = replace(failed, account=source.account, max_tokens=failed.max_tokens + 1)
    control = replace(
        _one(uncached, "control"),
        follows=source.id,
        again=failed.manner.variant is None,
    )
    return [Wave(1, [_one(source, "setup"), control])]
