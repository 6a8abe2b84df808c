"""Writes a repro script: the plan of one case, the scan's own rules, and the runtime."""

import copy
import math
import re
import textwrap
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from canary.checks.collapse import COLLAPSE, says_something_else
from canary.common.errors import UsageError
from canary.common.loops import wait_for
from canary.judge.logic import Symptom
from canary.judge.monitors.leaks import FOREIGN_CANARY, FOREIGN_FRAGMENT
from canary.judge.monitors.speed import FAST_PREFILL
from canary.judge.monitors.token_count import TOKEN_COUNT
from canary.judge.results import FollowUp
from canary.judge.retest import TRIALS_TO_CLEAR
from canary.model import canaries
from canary.model.finding import Code
from canary.prompts.pictures import picture_of
from canary.report.judged import Judged
from canary.report.replay import Replay
from canary.report.repro.embedding import Embedding, NotEmbeddable
from canary.report.repro.runtime import answers, client, command, evidence, plan, player
from canary.report.templating import fill
from canary.scanning.dry_run import Action, Appraise, DryRun, Recall, Sent, Together

_FEWEST_ROUNDS = 4  # a race can be missed by a whole round, however many trials that holds
_ATTEMPTS_AT_TRAFFIC = 3
_TIMES_AS_MANY = 3  # trials as the run needed for each symptom, since the fault may be rare
_A_ROUND, _MOST_TRIALS = 8, 2000
_FEWEST_WORDS = 60
_UNMEASURED = 1000  # tokens that are allowed for a tool, an image or another template
_LIMIT = 987_654_321  # stands for a request's own limit in the bodies that it shares
_PLACEHOLDER = re.compile(r"<[cwnr]\d+>")
_RUNTIME = (plan, answers, client, evidence, player, command)  # each needs only those before it
_OPENING_CONTROLS = 3


def script(run: Judged) -> str:
    history, verdict = run.history, run.verdict
    if not (replay := Replay.of(run)):
        raise UsageError(f"run {verdict.run} is {verdict.verdict}: it has no fault to reproduce")
    shared = Embedding(provided={"WORDS", "_LISTED"})
    runtime = [shared.add_module(module) for module in _RUNTIME]
    symptoms, found = _symptoms(replay), _codes_found(replay)
    shared, compared = _with_each(shared, [symptom.shows for symptom in symptoms])
    shared, certain = _with_each(shared, [code.in_a_script for code in found if code.in_a_script])
    unseen = _codes_unseen(replay, symptoms) if all([*compared, *certain]) else found

    # Where it could only draw more of a fault that it cannot judge, it shows that just once.
    shows_it_once = verdict.findings[0].meaning in unseen and not run.leaks
    count, wanted = (1, 1) if shows_it_once else _trials(replay)
    trial, control = _rehearsals(replay, count, symptoms)
    each_round = sum(sent.seen.request.role in ("trial", "probe") for sent in trial.sent)
    rounds = max(_FEWEST_ROUNDS, math.ceil(wanted / max(1, each_round)))
    for action in _flattened([*trial.actions, *control.actions]):
        if isinstance(action, Appraise | Recall):
            shared.add(action.by)
    functions = {
        "compared": f"[{', '.join(filter(None, compared))}]",
        "certain": f"[{', '.join(filter(None, certain))}]",
    }
    if any("image" in sent.call.kinds for sent in trial.sent):
        functions["draw_picture"] = shared.add(picture_of)

    opening = replay.lab()
    for _ in range(_OPENING_CONTROLS if history.calibration and not shows_it_once else 0):
        wait_for(opening.ask(opening.prompts.short, "quoted", role="control"))
    writer = _Writer(replay)
    sequences = {"opening": opening, "sequence": trial, "control": control}
    settings = _settings(replay) | {
        "rounds": 1 if shows_it_once else rounds,
        "attempts": 1 if replay.experiment.tokens or shows_it_once else _ATTEMPTS_AT_TRAFFIC,
        "needs_two_keys": any(map(_needs_two_keys, trial.sent)),
        "least_share": COLLAPSE if any(s.shows is says_something_else for s in symptoms) else 0,
        "judges_counts": TOKEN_COUNT in found,
        "unseen": [code.name for code in unseen],
    }
    return fill(
        "repro.py.jinja",
        None,
        # Everything that came from a run is written as a literal, so it cannot become code.
        literal=ascii,
        sequences={
            name: "\n".join(writer.lines(lab.actions, 3)) for name, lab in sequences.items()
        },
        texts=writer.texts,
        settings=settings,
        functions=functions,
        words=textwrap.fill(" ".join(_words(run)), 96),
        imports=sorted(shared.imports, key=lambda line: (line.startswith("from"), line)),
        shared=shared,
        runtime=runtime,
    )


def _rehearsals(replay: Replay, count: int, symptoms: list[Symptom]) -> tuple[DryRun, DryRun]:
    """Returns a round of so many trials, and one control."""
    layout = replay.failed.request.layout
    trial = replay.send_for_script(
        FollowUp("trial", count, layout if len(replay.check.symptoms) > 1 else None)
    )
    if replay.needs_a_bystander:
        wait_for(trial.ask(trial.prompts.short, "quoted", trial.tenant(0), role="bystander"))
        bystander = trial.actions.pop()
        trial.actions = [
            each
            for action in trial.actions
            for each in ([action, bystander] if _is_like_the_refused(action, replay) else [action])
        ]
    is_matched = any(symptom.matched for symptom in symptoms)
    return trial, replay.send_for_script(FollowUp("match" if is_matched else "control", 1, layout))


def _is_like_the_refused(action: Action, replay: Replay) -> bool:
    return isinstance(action, Sent) and action.seen.request.role == replay.failed.request.role


def _settings(replay: Replay) -> dict[str, object]:
    """Returns the fields of the plan that come from how the scan was made."""
    run, dialect, after = replay.run, replay.encoder.dialect, replay.failed.after
    start, calibration = run.history.start, run.history.calibration
    known = {"template", "answer_tokens", "estimated", "jitter"}
    was_hung_up_on = after is not None and after.request.hang_up
    in_prefill = after.response.at - after.request.at if after and was_hung_up_on else 0.002
    return {
        "route": replay.route,
        "route_from_the_root": dialect.routes("", start.model or "MODEL")[0],
        "route_if_streamed": unquote(dialect.path(replay.route, "generate", stream=True)),
        "headers": {"user-agent": f"canary/{start.version}", **dialect.headers},
        "auth": dialect.auth("<KEY>"),
        "key_variables": start.options.get("key_env", []),
        "header_names": start.options.get("header", []),
        "withheld": start.withheld,
        "variants": len(start.options.get("variant", [])),
        "calibration": calibration.model_dump(include=known) if calibration else None,
        "is_inexact": run.verdict.lengths_estimated,
        "fewest_tokens": calibration.fewest_tokens if calibration else 1,
        "seconds_in_prefill": round(in_prefill, 4),
        "was_between_accounts": run.verdict.findings[0].scope == "cross-account",
    }


def _needs_two_keys(sent: Sent) -> bool:
    """Returns whether it asks for another key's object, or repeats another key's request."""
    request, first = sent.seen.request, sent.seen.follows
    if sent.call.route:
        return request.account > 0
    is_a_repeat = first is not None and first.request.canaries == request.canaries
    return is_a_repeat and first is not None and first.request.account != request.account


def _codes_found(replay: Replay) -> list[Code]:
    example = replay.case.example
    return [each.meaning for each in replay.run.verdict.findings if example.id in each.requests]


def _codes_unseen(replay: Replay, symptoms: list[Symptom]) -> list[Code]:
    """Returns those of this case that the script has no way to judge."""
    found = _codes_found(replay)
    seen = {FOREIGN_CANARY, FOREIGN_FRAGMENT, TOKEN_COUNT}
    seen.update(code for symptom in symptoms for code in symptom.codes)
    # It can time only a length, and only where the first text does not wait for the whole answer.
    can_be_timed = replay.experiment.tokens and replay.run.history.streams
    if can_be_timed or len(found) > 1:
        seen.add(FAST_PREFILL)
    return [code for code in found if code not in seen and not code.in_a_script]


def _flattened(actions: list[Action]) -> Iterator[Action]:
    for action in actions:
        jobs = action.jobs if isinstance(action, Together) else []
        yield from (action, *(each for job in jobs for each in _flattened(job)))


def _symptoms(replay: Replay) -> list[Symptom]:
    """Those that the run found. On a busy engine, a leak shows as a missing canary."""
    found = {finding.code for finding in replay.run.verdict.findings}
    own: tuple[Symptom, ...] = replay.check.symptoms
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


def _trials(replay: Replay) -> tuple[int, int]:
    """Returns how many trials a round holds, and how many all the rounds should."""
    run, case = replay.run.judge.run, replay.case
    to_clear = TRIALS_TO_CLEAR * run.fleet.size
    if case.tokens:
        wanted = max(to_clear, case.trials(run))
        return math.ceil(wanted / _FEWEST_ROUNDS), wanted
    made = sum(trial.request.role != "setup" for trial in run.trials_of(case.experiment))
    # One leak ends the script, and any other symptom must come several times.
    events = _TIMES_AS_MANY * (1 if replay.run.leaks else 4)
    return _A_ROUND, min(_MOST_TRIALS, max(to_clear, math.ceil(events * made / len(case.failed))))


def _words(run: Judged) -> list[str]:
    """Where this engine's tokenizer splits some words, those that it was shown not to."""
    whole = run.history.calibration.whole_words if run.history.calibration else ()
    known = sorted(set(whole) & set(canaries.WORDS))
    return known if len(known) >= _FEWEST_WORDS else list(canaries.WORDS)


class _Writer:
    """Writes rehearsed calls as the script's literals, leaving out what is as usual."""

    def __init__(self, replay: Replay) -> None:
        self._encoder, self._route, run = replay.encoder, replay.route, replay.run
        self._is_exact = bool(run.history.calibration) and not run.verdict.lengths_estimated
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
                among = [each.id for each in action.among]
                arguments = f"{action.seen.id}, {action.by.__name__}, {among}, {action.text!a}"
                yield f"{indent}Appraise({arguments}),"
            elif isinstance(action, Recall):
                arguments = f"{action.seen.id}, {action.by.__name__}, {action.otherwise!a}"
                yield f"{indent}Recall({arguments}),"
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
        route = call.route.path if call.route else self._encoder.path(self._route, call)
        headers = self._encoder.headers(call)
        extra = 0
        if not (self._is_exact and request.is_plain):
            more_choices = (call.choices - 1) * request.max_tokens
            extra = _UNMEASURED + call.unsure_tokens + call.tokens // 3 + more_choices
        fields = {
            "layout": call.layout,
            "expects": call.expects,
            "labels": tuple(label.strip("<>") for label in call.labels),
            "account": min(request.account, 1),
            "follows": sent.seen.follows.id if sent.seen.follows else None,
            "after": sent.seen.after.id if sent.seen.after else None,
            "variant": call.variant,
            "repeat": call.repeat,
            "is_plain": request.is_plain and call.layout != "leading",
            "may_get_a_structure": request.may_get_a_structure,
            "hang_up": call.hang_up,
            "route": "" if route == self._route else route,
            "method": call.route.method if call.route else "",
            "headers": headers,
            "is_kept": call.is_kept,
            "extra": extra,
        }
        slots = " ".join(name.strip("<>") for name in names)
        first = (request.id, request.role, call.tokens, request.max_tokens, body, slots)
        usual = vars(plan.Send(0, "", 0, 0, [], ""))
        named = (f"{name}={value!a}" for name, value in fields.items() if value != usual[name])
        return f"Send({', '.join([*map(ascii, first), *named])})"
