"""A standalone script that reproduces a run's fault, for someone who has never seen this tool.

It replays the calls of the finding's own experiment, and has the scan's own matcher and symptoms.
"""

import copy
import math
import re
import textwrap
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from canary.dialects.encoding import BOUNDARY
from canary.error_wordings import OUT_OF_CREDIT, RATE, TOO_LONG
from canary.errors import UsageError
from canary.judge import stats
from canary.judge.claim import EXPLAINS_ALL, Symptom
from canary.judge.index import TOO_WEAK
from canary.judge.results import Need
from canary.model.call import merged
from canary.monitors import leaks
from canary.prompts import canaries
from canary.prompts.filler import filler_line
from canary.prompts.markers import lost_markers
from canary.prompts.pictures import picture_of
from canary.render.judged import Judged
from canary.render.rehearsed import Case
from canary.render.repro.embedding import Embedding, NotEmbeddable
from canary.render.templating import fill
from canary.sending.rehearsal import Action, Appraise, Recall, Sent, Together
from canary.wire import strands

_FEWEST_ROUNDS = 4  # a race can be missed by a whole round, however many trials that holds
_ATTEMPTS_AT_TRAFFIC = 3
_TIMES_AS_MANY = 3  # trials as the run needed for each symptom, since the fault may be rare
_A_ROUND, _MOST_TRIALS = 8, 2000
_FEWEST_WORDS = 60
_UNMEASURED = 1000  # tokens that are allowed for a tool, an image or another template
_LIMIT = 987_654_321  # stands for a request's own limit in the bodies that it shares
_PLACEHOLDER = re.compile(r"<[cwnr]\d+>")
_MATCHER = (
    *(canaries.shapes, canaries.candidate_words, canaries.fragments, canaries.words_of),
    *(canaries.words_held, canaries.chance, canaries.chance_of_any, canaries.chance_of_a_pair),
    *(stats.Tally, stats.chance_at_any_look, stats.chance_of_accidents),
    *(stats.most_by_chance, strands.gather, strands.texts_of, merged),
    *(lost_markers, filler_line),
)


def script(run: Judged) -> str:
    history, verdict = run.history, run.verdict
    if not (case := Case.of(run)):
        raise UsageError(f"run {verdict.run} is {verdict.verdict}: it has no fault to reproduce")
    symptoms, layout = _symptoms(case), case.failed.request.layout
    count, wanted = _trials(case)
    trial = case.rehearse(Need("trial", count, layout if len(case.check.symptoms) > 1 else None))
    is_matched = any(symptom.matched for symptom in symptoms)
    control = case.rehearse(Need("match" if is_matched else "control", 1, layout))
    each_round = sum(sent.seen.request.role in ("trial", "probe") for sent in trial.sent)

    source = Embedding(provided={"WORDS", "_LISTED"})
    for function in _MATCHER:
        source.add(function)
    if any("image" in sent.call.kinds for sent in trial.sent):
        source.add(picture_of)
    for action in _flattened([*trial.actions, *control.actions]):
        if isinstance(action, Appraise | Recall):
            source.add(action.by)
    found = [each.meaning for each in verdict.findings if case.failed.id in each.requests]
    source, compared = _with_each(source, [symptom.shows for symptom in symptoms])
    source, certain = _with_each(source, [code.in_a_script for code in found if code.in_a_script])

    writer, dialect, after = _Writer(case), case.encoder.dialect, case.failed.after
    calibration, model = history.calibration, history.start.model or "MODEL"
    settings = {
        "ROUTE, ROUTE_FROM_THE_ROOT": (case.route, dialect.routes("", model)[0]),
        "ROUTE_IF_STREAMED": unquote(dialect.path(case.route, "generate", stream=True)),
        "HEADERS": {"User-Agent": f"canary/{history.start.version}", **dialect.headers},
        "AUTH": dialect.auth("<KEY>"),
        "KEY_VARIABLES, HEADER_NAMES": tuple(
            history.start.options.get(name, []) for name in ("key_env", "header")
        ),
        "WITHHELD, VARIANTS": (
            history.start.withheld,
            len(history.start.options.get("variant", [])),
        ),
        "ROUNDS": max(_FEWEST_ROUNDS, math.ceil(wanted / max(1, each_round))),
        "ATTEMPTS": 1 if case.experiment.tokens else _ATTEMPTS_AT_TRAFFIC,
        "FEWEST_TOKENS": calibration.fewest_tokens if calibration else 1,
        "SECONDS_IN_PREFILL": round(
            after.response.at - after.request.at if after and after.request.hang_up else 0.002, 4
        ),
        "WAS_BETWEEN_ACCOUNTS": verdict.findings[0].scope == "cross-account",
        "SEES_EVERY_SYMPTOM": None not in (*compared, *certain),
        "EXPLAINS, TOO_WEAK": (EXPLAINS_ALL, TOO_WEAK),
        "PROOF, SURE, SURE_OF_PAIRS": (leaks.ACCIDENT, stats.SURE, leaks.PAIRS_BY_CHANCE),
        "TOO_LONG": TOO_LONG.pattern,
        "NOT_ABOUT_LENGTH": f"{RATE.pattern}|{OUT_OF_CREDIT.pattern}",
    }
    sequences = {"SEQUENCE": trial.actions, "CONTROL": control.actions}
    return fill(
        "repro.py.jinja",
        None,
        # Everything that came from a run is written as a literal, so it cannot become code.
        literal=ascii,
        sequences={name: "\n".join(writer.lines(each, 1)) for name, each in sequences.items()},
        texts=writer.texts,
        settings=settings,
        words=textwrap.fill(" ".join(_words(run)), 96),
        source=source,
        compared=list(filter(None, compared)),
        certain=list(filter(None, certain)),
    )


def _flattened(actions: list[Action]) -> Iterator[Action]:
    for action in actions:
        jobs = action.jobs if isinstance(action, Together) else []
        yield from (action, *(each for job in jobs for each in _flattened(job)))


def _symptoms(case: Case) -> list[Symptom]:
    """Those that the run found. On a busy engine, a leak shows as a missing canary."""
    found = {finding.code for finding in case.run.verdict.findings}
    own: tuple[Symptom, ...] = case.check.symptoms
    named = [each for each in own if found & {code.name for code in each.codes}]
    return named or [each for each in own if each.code == own[0].code]


def _with_each(source: Embedding, functions: list[Any]) -> tuple[Embedding, list[str | None]]:
    """A plugin's symptom may need its package. The script then cannot call an engine clean."""
    names: list[str | None] = []
    for function in functions:
        attempt = copy.copy(source)
        vars(attempt).update({name: copy.copy(value) for name, value in vars(source).items()})
        try:
            names.append(attempt.add(function))
            source = attempt
        except NotEmbeddable:
            names.append(None)
    return source, names


def _trials(case: Case) -> tuple[int, float]:
    """How many trials a round holds, and how many all the rounds should."""
    run, failed = case.run.judge.run, case.failed
    trials = [t for t in run.trials_of(case.experiment) if t.request.role != "setup"]
    named = set(case.run.verdict.findings[0].requests)
    if not case.experiment.tokens:
        each_event = len(trials) / max(1, sum(trial.id in named for trial in trials))
        wanted = _TIMES_AS_MANY * each_event * (1 if case.run.leaks else 4)
        return _A_ROUND, min(_MOST_TRIALS, max(12, wanted))
    alike = [trial for trial in trials if trial.request.layout == failed.request.layout]
    spoilt = sum(trial.missed or trial.id in named for trial in alike)
    for_a_rare_fault = _TIMES_AS_MANY * len(alike) / spoilt if 0 < spoilt < len(alike) else 1
    return max(2 * run.fleet.size if run.fleet.size > 1 else 1, math.ceil(for_a_rare_fault)), 0


def _words(run: Judged) -> list[str]:
    """Where this engine's tokenizer splits some words, those that it was shown not to."""
    whole = run.history.calibration.whole_words if run.history.calibration else ()
    known = sorted(set(whole) & set(canaries.WORDS))
    return known if len(known) >= _FEWEST_WORDS else list(canaries.WORDS)


class _Writer:
    """Writes rehearsed calls as the script's literals, leaving out what is as usual."""

    def __init__(self, case: Case) -> None:
        self._encoder, self._route = case.encoder, case.route
        self._is_exact = not case.run.verdict.lengths_estimated and bool(
            case.run.history.calibration
        )
        self.texts: dict[str, int] = {}

    def lines(self, actions: list[Action], depth: int) -> Iterator[str]:
        indent = "    " * depth
        for action in actions:
            if isinstance(action, Sent):
                yield f"{indent}{self._send(action)},"
            elif isinstance(action, Together):
                yield f"{indent}Together({action.at_once}, ["
                for job in action.jobs:
                    if len(inner := list(self.lines(job, depth + 2))) == 1:
                        yield f"{indent}    [{inner[0].strip(' ,')}],"
                    else:
                        yield from (f"{indent}    [", *inner, f"{indent}    ],")
                yield f"{indent}]),"
            elif isinstance(action, Appraise):
                name, among = action.by.__name__, [each.id for each in action.among]
                yield f"{indent}Appraise{(action.seen.id, name, among, action.text)!a},"
            elif isinstance(action, Recall):
                yield f"{indent}Recall{(action.seen.id, action.by.__name__, action.otherwise)!a},"
            else:
                yield f"{indent}{action:.3f},"

    def _send(self, sent: Sent) -> str:
        call, request = sent.call, sent.seen.request
        pieces = self._encoder.body(call, _LIMIT)
        used = _PLACEHOLDER.findall("".join(text for text, _ in pieces))
        names = list(dict.fromkeys([*call.canaries, *used]))

        def shared(text: str) -> int:
            text = _PLACEHOLDER.sub(lambda name: f"<{names.index(name[0])}>", text)
            return self.texts.setdefault(text.replace(str(_LIMIT), "<LIMIT>"), len(self.texts))

        body = [shared(text) if times == 1 else (shared(text), times) for text, times in pieces]
        is_exact = self._is_exact and request.is_plain
        route = call.route.path if call.route else self._encoder.path(self._route, call)
        unusual = {
            "layout": call.layout != "quoted" and call.layout,
            "markers": [label.strip("<>") for label in call.labels],
            "expects": call.expects != "canary" and call.expects,
            "key": min(request.account, 1),
            "follows": sent.seen.follows and sent.seen.follows.id,
            "after": sent.seen.after and sent.seen.after.id,
            "variant": call.variant is not None and call.variant + 1,
            "cacheable": call.cacheable,
            "hang_up": call.hang_up,
            "route": route != self._route and route,
            "method": call.route and call.route.method,
            "form": call.route and call.route.is_a_form and BOUNDARY,
            "kept": call.is_kept,
            "counted": is_exact and not call.repeat and call.layout != "leading",
            "extra": 0
            if is_exact
            else _UNMEASURED
            + call.unsure_tokens
            + call.tokens // 3
            + (call.choices - 1) * request.max_tokens,
        }
        slots = " ".join(name.strip("<>") for name in names)
        usual = (request.id, request.role, call.tokens, request.max_tokens, body, slots)
        named = (f"{name}={value!a}" for name, value in unusual.items() if value)
        return f"Send({', '.join([*map(ascii, usual), *named])})"
