"""Plans the run that validates a fix: it makes each experiment that failed again."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from canary import registry
from canary.checks.base import TRIALS
from canary.config.options import Options
from canary.config.reading import nearest
from canary.dialects.encoding import merged
from canary.errors import UsageError
from canary.history.history import History
from canary.judge import retest, stats
from canary.judge.index import Index
from canary.judge.judge import Judge
from canary.judge.reasons import Reason
from canary.judge.run_index import RunIndex
from canary.judge.safe_length import is_of_a_length
from canary.judge.verdict import Verdict, verdict_of
from canary.model.events import QUOTING, Experiment, Failure, Retest
from canary.model.finding import Finding
from canary.model.observation import Observation
from canary.planning.hints import hints_from
from canary.planning.plan import Plan, make_plan
from canary.planning.probe import Probe, steps_from
from canary.text import listed
from canary.wire.credentials import HIDDEN
from canary.wire.endpoint import Endpoint

# Saved options that say how to test. Keys, headers and URLs never come from a saved run.
_INHERITED = (
    *("tenants", "replicas", "replica_header", "answers_as", "stream", "body", "variant"),
    *("dialect", "strict", "echo_only", "accept"),
)
_FEWEST_TRIALS, _FEWEST_SHORT_TRIALS = 8, 59  # the second sees a fault in 5% of them
_SHORT = 512


async def plan_verification(
    failed: History, url: str, options: Options, expect: str | None
) -> Plan:
    if expect not in (None, *retest.EXPECTABLE):
        raise UsageError(f"cannot expect {expect!r}; {nearest(expect, retest.EXPECTABLE)}")
    judge = Judge(RunIndex(failed))
    verdict = verdict_of(judge)
    findings = _to_retest(verdict, judge)
    named = sorted({request for finding in findings for request in finding.requests})
    if not (failures := [failed.observations[request] for request in named]):
        raise UsageError(f"run {verdict.run} is {verdict.verdict}: it has no failure to repeat")
    at_lengths, in_traffic = _by_experiment(judge.run, failures)
    if expect and not at_lengths:
        raise UsageError(f"--expect is about lengths, and run {verdict.run} failed at none")

    # Both ends of the window: an engine that hangs is sent only three such prompts.
    ends = _ends_of_each_window(judge.run, at_lengths)
    lengths = sorted({tokens for tokens, _ in ends})
    tables = [_table(judge, each, seen) for each, seen in in_traffic]
    builds_on_overflow = any(registry.checks()[table["kind"]].follows for table in tables)
    first: list[dict[str, Any]] = []
    if lengths:
        probes = [probe for tokens in lengths for probe in judge.run.at_length(tokens)]
        trials = min(TRIALS, max(_FEWEST_TRIALS, _to_see_again(probes, at_lengths)))
        first = [{"kind": "plant"}, {"kind": "lengths", "tokens": lengths, "trials": trials}]
    first += [{"kind": "overflow"}] * (bool(lengths) or builds_on_overflow)
    last = [{"kind": "ladder"}] * bool(lengths)
    probe = Probe("verify", steps_from([*first, *tables, *last], f"run {verdict.run}"))

    options = _with_saved(failed, url, options)
    plan = await make_plan(url, options, probe, hints_from(judge), usual_model=failed.start.model)
    steps = range(len(probe.steps) - len(last) - len(tables) + 1, len(probe.steps) - len(last) + 1)
    retested = [*_failures_at(judge, ends)]
    open_steps = []
    for step, (experiment, seen) in zip(steps, in_traffic, strict=True):
        retested += _failures_of(judge, experiment, seen, step)
        open_steps += [step] * _asked_openly(seen)
    if _asked_openly(at_lengths):
        open_steps += [at for at, each in enumerate(probe.steps, 1) if each.name == "lengths"]
    unsent = {name.lower() for name in failed.start.options.get("header", [])}
    unsent -= {line.partition(":")[0].strip().lower() for line in options.header}
    return replace(
        plan,
        retest=Retest(
            run=verdict.run,
            verdict=verdict.verdict,
            model=_faulty_model(judge.run, failures),
            failures=tuple(retested),
            expect=expect,
            replicas=tuple(row.name for row in verdict.replicas if row.status == "faulty"),
            fleet=tuple(row.name for row in verdict.replicas),
            open_steps=tuple(open_steps),
        ),
        unfit=tuple(_why_unfit(failed, findings, plan)),
        notes=tuple(f"run {verdict.run} also sent the header {name}" for name in sorted(unsent)),
    )


def _to_retest(verdict: Verdict, judge: Judge) -> list[Finding]:
    """An anomaly that a clean run put down to chance is no failure. One left undecided is."""
    warnings = (w for w in verdict.warnings if w.meaning.is_news or verdict.verdict != "clean")
    return verdict.findings or [w for w in warnings if w.code not in judge.alarms.accepted]


def _by_experiment(
    run: RunIndex, failures: list[Observation]
) -> tuple[list[Observation], list[tuple[Experiment, list[Observation]]]]:
    """Those that their length alone explains, and the others with their experiments."""
    at_lengths: list[Observation] = []
    others: dict[int, list[Observation]] = {}
    for seen in failures:
        experiment = run.history.experiment_of(seen.id)
        is_a_lengths = not experiment or experiment.tokens or experiment.optional
        if is_a_lengths and (is_of_a_length(seen) or not run.is_short(seen.tokens)):
            at_lengths.append(seen)
        else:
            is_its_own = experiment and not experiment.tokens
            others.setdefault(seen.request.experiment if is_its_own else 1, []).append(seen)
    return at_lengths, [(run.history.experiments[number], seen) for number, seen in others.items()]


def _ends_of_each_window(run: RunIndex, failures: list[Observation]) -> list[tuple[int, Index]]:
    lengths: dict[Index, list[int]] = {}
    for seen in failures:
        replica = run.fleet.apart(seen)
        lengths.setdefault(replica if replica and not replica.stands_in else run, []).append(
            seen.tokens
        )
    return [(end, index) for index, own in lengths.items() for end in sorted({min(own), max(own)})]


def _failures_at(judge: Judge, ends: list[tuple[int, Index]]) -> Iterator[Failure]:
    for tokens, index in ends:
        experiment = judge.run.history.of_length.get(tokens)
        before = retest.outcome_of(judge, experiment, index) if experiment else "faulty"
        yield Failure(before=before, tokens=tokens, replica=getattr(index, "name", None))


def _failures_of(
    judge: Judge, experiment: Experiment, failures: list[Observation], step: int
) -> Iterator[Failure]:
    run, label = judge.run, f"{experiment.family}: {experiment.label}"
    replicas = (run.fleet.apart(seen) for seen in failures)
    for replica in dict.fromkeys(each if each in judge.faulty_from else None for each in replicas):
        before = retest.outcome_of(judge, experiment, replica or run)
        yield Failure(before=before, step=step, label=label, replica=replica and replica.name)


def _table(judge: Judge, experiment: Experiment, failures: list[Observation]) -> dict[str, Any]:
    trials = [t for t in judge.run.trials_of(experiment) if t.request.role != "setup"]
    is_short = all(seen.tokens <= _SHORT for seen in (*trials, *failures))
    fewest = max(
        experiment.trials,
        experiment.params.get("tenants", 0),
        _FEWEST_SHORT_TRIALS if is_short else _FEWEST_TRIALS,
    )
    needed = max(fewest, min(4 * TRIALS, _to_see_again(trials, failures)))
    return experiment.table | {"default_trials": needed}


def _to_see_again(trials: list[Observation], failures: list[Observation]) -> int:
    """Enough to see the fault 99 times in 100, even if a fix made it half as frequent."""
    spoilt = {seen.id for seen in failures if seen.answered}
    events = sum(trial.missed or trial.id in spoilt for trial in trials)
    return stats.trials_to_see(events / len(trials) / 2, unseen=0.01) if events else 0


def _asked_openly(failures: list[Observation]) -> bool:
    return bool(failures) and all(seen.request.layout not in QUOTING for seen in failures)


def _with_saved(failed: History, url: str, given: Options) -> Options:
    start = failed.start
    saved = {name: start.options[name] for name in _INHERITED if name in start.options}
    if (trials := start.options.get("trials")) and trials > TRIALS:
        saved["trials"] = trials  # fewer than usual may have found the fault by luck
    fields = given.model_dump(exclude_unset=True)
    if "body" in start.withheld and "body" in fields:
        fields["body"] = merged(saved.get("body", {}), fields["body"])
    for name in start.withheld:
        blanked = list(_blanked((saved | fields).get(name)))
        if blanked or (name not in fields and not _has_the_same_route(failed, url, saved | fields)):
            which = f"the field {listed(blanked)}" if blanked else "a secret field"
            raise UsageError(
                f"run {start.run} sent {which} in --{name}, and did not save its value; "
                f"pass --{name} again, as you did then"
            )
    return Options.model_validate(saved | fields)


def _has_the_same_route(failed: History, url: str, options: dict[str, Any]) -> bool:
    """Then the headers and the query account for all that the run did not save."""
    start = failed.start
    digest = Endpoint(url, Options.model_validate(options)).route_digest(start.run)
    return bool(start.route) and digest == start.route


def _blanked(value: Any) -> Iterator[str]:
    for name, each in value.items() if isinstance(value, dict) else ():
        is_blank = HIDDEN in (each if isinstance(each, list) else [each])
        yield from [repr(name)] if is_blank else _blanked(each)
    for each in value if isinstance(value, list | tuple) else ():
        yield from _blanked(each)


def _why_unfit(failed: History, findings: list[Finding], plan: Plan) -> Iterator[Reason]:
    options = plan.options
    if plan.endpoint.accounts < 2 and any(each.scope == "cross-account" for each in findings):
        yield Reason(
            "the leak was between two accounts, and one key cannot show that it is gone",
            "Give --key-env once for each of two keys.",
        )
    streams = {failed.streams and failed.requests[n].stream for f in findings for n in f.requests}
    if options.stream != failed.start.options.get("stream", True) and options.stream not in streams:
        mode = "unstreamed" if options.stream else "streamed"
        yield Reason(f"the fault was seen in {mode} requests", "Leave the stream mode as it was.")
    if accepted := [each.code for each in findings if each.code in options.accept]:
        yield Reason(f"{listed(accepted)} is what was to be retested", "Leave it out of --accept.")


def _faulty_model(failed: RunIndex, failures: list[Observation]) -> str | None:
    """A fault of a stand-in is not mended by testing the model that was asked."""
    stand_ins = {s.response.model for s in failures if s.response.stand_in and s.response.model}
    return min(stand_ins or retest.answering_models(failed), default=None)
