"""Writes a repro script: the plan of one case, the scan's own rules, and the runtime.

The case's check sends one round of trials, and one control, in a dry run. Those requests are
written down as literals, with slots where the script draws fresh canaries. The functions by which
the scan tells each symptom are copied in, so the script judges as the scan did. A finding that it
has no way to judge is listed in the plan, and the script then never calls an engine clean.
"""

import math
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple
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
from canary.model.call import Call
from canary.model.finding import Code
from canary.prompts.pictures import picture_of
from canary.report.judged import Judged
from canary.report.replay import Replay
from canary.report.repro.embedding import Embedding, NotEmbeddable
from canary.report.repro.runtime import answers, client, command, evidence, plan, player
from canary.report.steps import is_a_trial
from canary.report.templating import fill
from canary.scanning.dry_run import Action, Appraise, DryRun, Recall, Sent, Together

_FEWEST_ROUNDS = 4  # a race can be missed by a whole round, however many trials that holds
_ATTEMPTS_AT_TRAFFIC = 3  # at all the rounds, for a fault that is not one of length
_TIMES_AS_MANY = 3  # trials as the run needed for each symptom, since the fault may be rare
_SYMPTOMS_TO_CONFIRM = 4  # that a fault other than a leak is given the trials to show
_TRIALS_IN_A_ROUND = 8  # the evidence is weighed after each round, so a sure fault ends it early
_MOST_TRIALS = 2000  # in all the rounds; it bounds the cost of a very rare fault
_OPENING_CONTROLS = 3  # short prompts, to learn the engine's overhead in time and in tokens
_FEWEST_WORDS = 60  # to draw canaries from; with fewer, two could be alike by chance
_UNMEASURED = 1000  # tokens that are allowed for a tool, an image or another template
_SECONDS_IN_PREFILL = 0.002  # before a hang-up, if the run has none to go by
_LIMIT = 987_654_321  # stands for a request's own limit in the bodies that it shares
_WORDS_WIDTH = 96  # columns of the script's list of words
_DEPTH_OF_ACTIONS = 3  # levels of indentation, in `repro.py.jinja`
_PLACEHOLDER = re.compile(r"<[cwnr]\d+>")
_RUNTIME = (plan, answers, client, evidence, player, command)  # each needs only those before it


class _Rules(NamedTuple):
    """The scan's rules that a script judges by. Functions are given by their names in it."""

    embedding: Embedding
    compared: list[str]  # the symptoms that are weighed against controls
    certain: list[str]  # those that need no controls
    unseen: list[Code]  # the case's codes that it cannot judge


class _Sequences(NamedTuple):
    """The dry runs that become the plan's lists of actions, and how often the trials are played."""

    opening: DryRun
    trials: DryRun
    control: DryRun
    interruptions: DryRun
    rounds: int
    attempts: int


def script(run: Judged) -> str:
    """Returns the source of a standalone script that reproduces a run's first finding.

    Raises UsageError if the run has no finding whose requests can be built again.
    """
    verdict = run.verdict
    if not (replay := Replay.of(run)):
        raise UsageError(f"run {verdict.run} is {verdict.verdict}: it has no fault to reproduce")
    embedding = Embedding(provided={"WORDS", "_LISTED"})
    runtime = [embedding.add_module(module) for module in _RUNTIME]
    symptoms = _symptoms(replay)
    rules = _embed_rules(embedding, replay, symptoms)
    # Where it could only draw more of a fault that it cannot judge, it shows that just once.
    shows_it_once = verdict.findings[0].meaning in rules.unseen and not run.leaks
    sequences = _sequences(replay, symptoms, shows_it_once=shows_it_once)
    functions = _embed_functions(rules, sequences)
    is_a_collapse = any(symptom.shows is says_something_else for symptom in symptoms)
    settings = _settings(replay) | {
        "rounds": sequences.rounds,
        "attempts": sequences.attempts,
        "needs_two_keys": any(map(_needs_two_keys, sequences.trials.sent)),
        "least_share": COLLAPSE if is_a_collapse else 0,
        "judges_counts": TOKEN_COUNT in _codes_found(replay),
        "unseen": [code.name for code in rules.unseen],
    }
    writer = _Writer(replay)
    return fill(
        "repro.py.jinja",
        None,
        # Everything that came from a run is written as a literal, so it cannot become code.
        literal=ascii,
        sequences={
            "opening": writer.source_of(sequences.opening),
            "sequence": writer.source_of(sequences.trials),
            "control": writer.source_of(sequences.control),
            "interruptions": writer.source_of(sequences.interruptions),
        },
        texts=writer.texts,
        settings=settings,
        functions=functions,
        words=textwrap.fill(" ".join(_words(run)), _WORDS_WIDTH),
        imports=sorted(rules.embedding.imports, key=lambda line: (line.startswith("from"), line)),
        shared=rules.embedding,
        runtime=runtime,
    )


def _embed_rules(embedding: Embedding, replay: Replay, symptoms: list[Symptom]) -> _Rules:
    """Copies the functions that recognise the fault, and returns them with the extended embedding.

    An embedding is the source gathered for the script. A plugin's function may need its package,
    and so cannot be copied. The script can then judge none of the findings.
    """
    found = _codes_found(replay)
    to_compare = [symptom.shows for symptom in symptoms]
    conclusive = [code.in_a_script for code in found if code.in_a_script]
    embedding, compared = _with_each(embedding, to_compare)
    embedding, certain = _with_each(embedding, conclusive)
    has_them_all = len(compared) == len(to_compare) and len(certain) == len(conclusive)
    unseen = _codes_unseen(replay, symptoms) if has_them_all else found
    return _Rules(embedding, compared, certain, unseen)


def _embed_functions(rules: _Rules, sequences: _Sequences) -> dict[str, str]:
    """Copies into the script the functions that read replies or draw pictures.

    Returns the source of those fields of the script's `Plan` whose values are functions.
    """
    for action in _flattened([*sequences.trials.actions, *sequences.control.actions]):
        if isinstance(action, Appraise | Recall):
            rules.embedding.add(action.by)
    functions = {
        "compared": f"[{', '.join(rules.compared)}]",
        "certain": f"[{', '.join(rules.certain)}]",
    }
    if _has_an_image(sequences.trials):
        functions["draw_picture"] = rules.embedding.add(picture_of)
    elif _has_an_image(sequences.interruptions):
        # One that is only to be refused can be blank, which spares the script a need for Pillow.
        functions["draw_picture"] = f"lambda words: {picture_of('')!r}"
    return functions


def _has_an_image(lab: DryRun) -> bool:
    """Returns whether any request that this dry run has noted holds an image."""
    return any("image" in sent.call.kinds for sent in lab.sent)


def _sequences(replay: Replay, symptoms: list[Symptom], *, shows_it_once: bool) -> _Sequences:
    """Returns what the script sends: some short prompts, rounds of trials, and a control.

    A control is a request without the fault's trigger. With `shows_it_once`, which is for a fault
    that the script cannot judge, there is one round of one trial and no short prompt.
    """
    in_a_round, in_all = (1, 1) if shows_it_once else _trial_counts(replay)
    trials = _round_of_trials(replay, in_a_round)
    is_matched = any(symptom.matched for symptom in symptoms)
    layout = replay.failed.request.layout
    control = replay.send_for_script(FollowUp("match" if is_matched else "control", 1, layout))
    opening = replay.new_dry_run()
    if shows_it_once:
        return _Sequences(opening, trials, control, replay.new_dry_run(), rounds=1, attempts=1)
    if replay.run.history.calibration:
        for _ in range(_OPENING_CONTROLS):
            wait_for(opening.ask(opening.prompts.short, "quoted", role="control"))
    sent_in_a_round = max(1, sum(map(is_a_trial, trials.sent)))
    rounds = max(_FEWEST_ROUNDS, math.ceil(in_all / sent_in_a_round))
    attempts = 1 if replay.experiment.tokens else _ATTEMPTS_AT_TRAFFIC
    return _Sequences(opening, trials, control, _interruptions(replay), rounds, attempts)


def _interruptions(replay: Replay) -> DryRun:
    """Returns a dry run that has noted, as setups, the hang-ups and refusals before the fault."""
    lab = replay.new_dry_run()
    lab.role = "setup"
    if check := replay.interruptions:
        count = check.times_to_send * replay.run.judge.run.fleet.size
        wait_for(check.send(lab, FollowUp("trial", count)))
    return lab


def _round_of_trials(replay: Replay, count: int) -> DryRun:
    """Returns a dry run that has noted `count` trials, the requests that may show the fault.

    If the fault strikes whoever comes after a refusal, each is followed by a bystander: another
    tenant's short, plain request.
    """
    layout = replay.failed.request.layout if len(replay.check.symptoms) > 1 else None
    lab = replay.send_for_script(FollowUp("trial", count, layout))
    if replay.needs_a_bystander:
        wait_for(lab.ask(lab.prompts.short, "quoted", lab.tenant(0), role="bystander"))
        *actions, bystander = lab.actions
        lab.actions = []
        for action in actions:
            lab.actions.append(action)
            if _is_like_the_refused(action, replay):
                lab.actions.append(bystander)
    return lab


def _is_like_the_refused(action: Action, replay: Replay) -> bool:
    """Returns whether this is a request in the role of the one that a bystander followed."""
    return isinstance(action, Sent) and action.seen.request.role == replay.failed.request.role


def _settings(replay: Replay) -> dict[str, object]:
    """Returns the fields of the plan that come from how the scan was made."""
    run = replay.run
    dialect = replay.encoder.dialect
    start, calibration = run.history.start, run.history.calibration
    known = {"template", "answer_tokens", "estimated", "jitter"}
    after = replay.failed.after
    in_prefill = _SECONDS_IN_PREFILL
    if after and after.request.hang_up:
        in_prefill = after.response.at - after.request.at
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
    """Returns whether a request makes sense only with a second API key.

    It does if it asks for another key's stored object, or repeats another key's request.
    """
    request, first = sent.seen.request, sent.seen.follows
    if sent.call.route:
        return request.account > 0
    if first is None:
        return False
    return first.request.canaries == request.canaries and first.request.account != request.account


def _codes_found(replay: Replay) -> list[Code]:
    """Returns the kinds of finding that cite the request chosen as the fault's example."""
    example = replay.case.example
    return [each.meaning for each in replay.run.verdict.findings if example.id in each.requests]


def _codes_unseen(replay: Replay, symptoms: list[Symptom]) -> list[Code]:
    """Returns the kinds of finding on the example request that the script has no way to judge.

    It can judge leaked canaries, token counts, these `symptoms`, and any kind that brings a test of
    its own. An answer that came too soon is listed only if it is the sole finding and cannot be
    timed.
    """
    found = _codes_found(replay)
    seen = {FOREIGN_CANARY, FOREIGN_FRAGMENT, TOKEN_COUNT}
    seen.update(code for symptom in symptoms for code in symptom.codes)
    # It can time only a length, and only where the first text does not wait for the whole answer.
    can_be_timed = replay.experiment.tokens and replay.run.history.streams
    if can_be_timed or len(found) > 1:
        seen.add(FAST_PREFILL)
    return [code for code in found if code not in seen and not code.in_a_script]


def _flattened(actions: list[Action]) -> Iterator[Action]:
    """Yields all the actions, those inside a `Together` too."""
    for action in actions:
        yield action
        if isinstance(action, Together):
            for job in action.jobs:
                yield from _flattened(job)


def _symptoms(replay: Replay) -> list[Symptom]:
    """Returns the signs of a fault that the script is to look for, out of those of the check.

    They are those whose finding the run made. A run that only proved a leak made none of them. It
    gets the check's main symptom, its first, since on a busy engine a leak shows only as that.
    """
    found = {finding.code for finding in replay.run.verdict.findings}
    own: tuple[Symptom, ...] = replay.check.symptoms
    named = [each for each in own if found & {code.name for code in each.codes}]
    return named or [each for each in own if each.code == own[0].code]


def _with_each(embedding: Embedding, functions: list[Any]) -> tuple[Embedding, list[str]]:
    """Returns the embedding extended by the functions that can be copied, and their names."""
    names = []
    for function in functions:
        attempt = embedding.copy()
        with suppress(NotEmbeddable):
            names.append(attempt.add(function))
            embedding = attempt
    return embedding, names


def _trial_counts(replay: Replay) -> tuple[int, int]:
    """Returns how many trials, or test requests, one round holds, and how many all should.

    All together are enough to call a fault fixed on every replica. For a fault that is not one of
    prompt length, they grow with how rarely the run saw it, up to a cap.
    """
    run, case = replay.run.judge.run, replay.case
    to_clear = TRIALS_TO_CLEAR * run.fleet.size
    if case.tokens:
        wanted = max(to_clear, case.trials(run))
        return math.ceil(wanted / _FEWEST_ROUNDS), wanted
    made = sum(trial.request.role != "setup" for trial in run.trials_of(case.experiment))
    # One leak ends the script, and any other symptom must come several times.
    events = _TIMES_AS_MANY * (1 if replay.run.leaks else _SYMPTOMS_TO_CONFIRM)
    to_see_them = math.ceil(events * made / len(case.failed))
    return _TRIALS_IN_A_ROUND, min(_MOST_TRIALS, max(to_clear, to_see_them))


def _words(run: Judged) -> list[str]:
    """Returns the words that the script draws its canaries from.

    Where this engine's tokenizer splits some words, they are those that it was shown to keep whole.
    """
    whole = run.history.calibration.whole_words if run.history.calibration else ()
    known = sorted(set(whole) & set(canaries.WORDS))
    return known if len(known) >= _FEWEST_WORDS else list(canaries.WORDS)


class _Writer:
    """Writes the calls of dry runs as literals, leaving out the fields at their defaults."""

    def __init__(self, replay: Replay) -> None:
        run = replay.run
        self._encoder = replay.encoder
        self._route = replay.route
        self._is_exact = bool(run.history.calibration) and not run.verdict.lengths_estimated
        self.texts: dict[str, int] = {}  # the pieces of all the bodies, each with its number

    def source_of(self, lab: DryRun) -> str:
        """Returns the items of a list of a dry run's actions, and adds their pieces to `texts`."""
        return "\n".join(self._lines(lab.actions, _DEPTH_OF_ACTIONS))

    def _lines(self, actions: list[Action], depth: int) -> Iterator[str]:
        """Yields the lines of these actions, indented by `depth` levels."""
        indent = "    " * depth
        for action in actions:
            if isinstance(action, Sent):
                yield f"{indent}{self._send(action)},"
            elif isinstance(action, Together):
                yield f"{indent}Together({action.at_once}, ["
                for job in action.jobs:
                    yield from self._job(job, depth + 1)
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

    def _job(self, job: list[Action], depth: int) -> list[str]:
        """Returns the lines of one job of a `Together`. A job of one request takes one line."""
        indent = "    " * depth
        inner = list(self._lines(job, depth + 1))
        if len(inner) == 1:
            return [f"{indent}[{inner[0].strip(' ,')}],"]
        return [f"{indent}[", *inner, f"{indent}],"]

    def _send(self, sent: Sent) -> str:
        """Returns the source of the `Send` for one request."""
        request = sent.seen.request
        body, slots = self._body(sent.call)
        first = (request.id, request.role, sent.call.tokens, request.max_tokens, body, slots)
        usual = vars(plan.Send(0, "", 0, 0, [], ""))
        fields = self._optional_fields(sent).items()
        named = (f"{name}={value!a}" for name, value in fields if value != usual[name])
        return f"Send({', '.join([*map(ascii, first), *named])})"

    def _body(self, call: Call) -> tuple[list[int | tuple[int, int]], str]:
        """Returns the `body` and the `slots` of a call's `Send`, and adds its pieces to `texts`.

        `body` lists pieces by their number in `texts`, and `slots` names what fills their
        placeholders. Those are numbered anew in each request, so that like requests share pieces.
        """
        pieces = self._encoder.body(call, _LIMIT)
        used = _PLACEHOLDER.findall("".join(text for text, _ in pieces))
        names = list(dict.fromkeys([*call.canaries, *used]))
        body: list[int | tuple[int, int]] = []
        for text, times in pieces:
            shared = _PLACEHOLDER.sub(lambda name: f"<{names.index(name[0])}>", text)
            number = self.texts.setdefault(shared.replace(str(_LIMIT), "<LIMIT>"), len(self.texts))
            body.append(number if times == 1 else (number, times))
        return body, " ".join(name.strip("<>") for name in names)

    def _extra_tokens(self, sent: Sent) -> int:
        """Returns the most that a request may cost beyond its text and its limit.

        Where its length is not known exactly, a third more is allowed for.
        """
        call, request = sent.call, sent.seen.request
        if self._is_exact and request.is_plain:
            return 0
        more_choices = (call.choices - 1) * request.max_tokens
        return _UNMEASURED + call.unsure_tokens + call.tokens // 3 + more_choices

    def _optional_fields(self, sent: Sent) -> dict[str, object]:
        """Returns a request's value for each field of `Send` that has a default."""
        call, request = sent.call, sent.seen.request
        route = call.route.path if call.route else self._encoder.path(self._route, call)
        return {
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
            "headers": self._encoder.headers(call),
            "is_kept": call.is_kept,
            "extra": self._extra_tokens(sent),
        }
