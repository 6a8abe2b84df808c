"""Plans the run that validates a fix: it makes each experiment that failed again."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from canary.checks.base import TRIALS
from canary.checks.engine_size import SHORT_REQUEST
from canary.checks.step import installed_steps
from canary.client.credentials import HIDDEN
from canary.client.endpoint import Endpoint
from canary.common.errors import UsageError
from canary.common.text import listed, nearest
from canary.config.options import Options
from canary.judge import retest
from canary.judge.judge import Judge
from canary.judge.reasons import Reason
from canary.judge.retest import TRIALS_TO_CLEAR
from canary.judge.run_index import RunIndex
from canary.judge.verdict import verdict_of
from canary.model.call import merged
from canary.model.events import Start
from canary.model.history import History
from canary.scanning.planning.hints import hints_from
from canary.scanning.planning.plan import Plan, make_plan
from canary.scanning.planning.probe import Probe, steps_from
from canary.scanning.planning.rerun import Rerun, Table, rerun_of
from canary.scanning.sending.replicas import trials_for_each

# Saved options that say how to test. Keys, headers and URLs never come from a saved run.
_INHERITED = (
    *("tenants", "replicas", "replica_header", "answers_as", "stream", "body", "variant"),
    *("dialect", "strict", "echo_only", "accept"),
)


async def plan_verification(
    failed: History, url: str, options: Options, expect: str | None
) -> Plan:
    """Returns the plan that repeats a run's failures against the engine at `url`.

    `expect` is what --expect demands of the lengths that had failed.
    """
    if expect not in (None, *retest.EXPECTABLE):
        raise UsageError(f"cannot expect {expect!r}; {nearest(expect, retest.EXPECTABLE)}")
    if options.skip:
        raise UsageError("verify: skip does not apply, since all that failed must be made again")
    start = failed.start
    judge = Judge(RunIndex(failed))
    rerun = rerun_of(judge, verdict_of(judge))
    if expect and not rerun.lengths:
        raise UsageError(f"--expect is about lengths, and run {start.run} failed at none")

    probe = Probe("verify", steps_from(_steps_to_verify(rerun), f"run {start.run}"))
    options = with_saved(start, url, options)
    plan = await make_plan(url, options, probe, hints_from(judge), usual_model=start.model)
    asked = rerun.retest_at([probe.number_of(table) for table in rerun.steps])
    unsent = _headers_not_sent_again(start, options)
    return replace(
        plan,
        budget=_budget_to_clear(rerun, plan),
        retest=asked.model_copy(update={"expect": expect, "must_clear": True}),
        unfit=tuple(why_unfit(rerun, plan)),
        notes=tuple(f"run {start.run} also sent the header {name}" for name in unsent),
    )


def _steps_to_verify(rerun: Rerun) -> list[Table]:
    """Returns the steps that repeat a run's failures, with the other steps that those need.

    Where lengths failed, other lengths are tested too, since a fix may only move the fault.
    """
    if rerun.lengths:
        return [
            {"kind": "plant"},
            rerun.steps[0],
            {"kind": "overflow"},
            *rerun.of_traffic,
            {"kind": "ladder"},
        ]
    if builds_on_overflow(rerun):
        return [{"kind": "overflow"}, *rerun.of_traffic]
    return list(rerun.of_traffic)


def _headers_not_sent_again(start: Start, options: Options) -> list[str]:
    """Returns the names of the headers that the saved run sent, and these options do not."""
    sent_then = {name.lower() for name in start.options.get("header", [])}
    sent_now = {line.partition(":")[0].strip().lower() for line in options.header}
    return sorted(sent_then - sent_now)


def _budget_to_clear(rerun: Rerun, plan: Plan) -> int:
    """Returns the user's cap or else the default, with room for each replica to get its trials."""
    replicas = max(len(rerun.retest.fleet), plan.options.replicas)
    if plan.options.token_cap is not None or replicas == 1:
        return plan.budget
    one_trial_of_each = sum(rerun.lengths) + len(rerun.steps) * SHORT_REQUEST
    return plan.budget + trials_for_each(replicas, TRIALS_TO_CLEAR) * one_trial_of_each


def builds_on_overflow(rerun: Rerun) -> bool:
    """Returns whether a step that is to be repeated needs the overflow step before it."""
    return any(installed_steps()[table["kind"]].follows for table in rerun.of_traffic)


def with_saved(start: Start, url: str, given: Options) -> Options:
    """Returns the given options, filled in with those of a saved run that say how to test.

    Raises UsageError if that run sent a secret field which is not given again.
    """
    saved = {name: start.options[name] for name in _INHERITED if name in start.options}
    if (trials := start.options.get("trials")) and trials > TRIALS:
        saved["trials"] = trials  # fewer than usual may have found the fault by luck
    fields = given.model_dump(exclude_unset=True)
    if "body" in start.withheld and "body" in fields:
        fields["body"] = merged(saved.get("body", {}), fields["body"])
    options = saved | fields
    for name in start.withheld:
        if lacking := _secret_lacking(start, url, options, name, is_given=name in fields):
            raise UsageError(
                f"run {start.run} sent {lacking} in --{name}, and did not save its value; "
                f"pass --{name} again, as you did then"
            )
    return Options.model_validate(options)


def _secret_lacking(
    start: Start, url: str, options: dict[str, Any], name: str, *, is_given: bool
) -> str | None:
    """Returns words for the secret that the option `name` still lacks, or None if it is whole.

    The saved run did not keep its secrets. `options` are its own merged with the new ones, and
    `is_given` says whether the user has passed this option again.
    """
    if blanked := list(_blanked(options.get(name))):
        return f"the field {listed(blanked)}"
    if not is_given and not _has_the_same_route(start, url, options):
        return "a secret field"
    return None


def _has_the_same_route(start: Start, url: str, options: dict[str, Any]) -> bool:
    """Returns whether the digest of the unsaved settings is that of the saved run.

    Then the headers and the query account for all that the run did not save.
    """
    digest = Endpoint(url, Options.model_validate(options)).route_digest(start.run)
    return bool(start.route) and digest == start.route


def _blanked(value: Any) -> Iterator[str]:
    """Yields, in quotes, the name of each field at any depth whose value was saved as hidden."""
    if isinstance(value, dict):
        for name, inner in value.items():
            items = inner if isinstance(inner, list) else [inner]
            if HIDDEN in items:
                yield repr(name)
            else:
                yield from _blanked(inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _blanked(inner)


def why_unfit(rerun: Rerun, plan: Plan) -> Iterator[Reason]:
    """Yields each reason why this plan's options could not show that the faults are gone."""
    options = plan.options
    if plan.endpoint.accounts < 2 and rerun.crosses_accounts:
        yield Reason(
            "the leak was between two accounts, and one key cannot show that it is gone",
            "Give --key-env once for each of two keys.",
        )
    streamed = rerun.start.options.get("stream", True) if rerun.start else options.stream
    if options.stream not in (streamed, *rerun.stream_modes):
        mode = "unstreamed" if options.stream else "streamed"
        yield Reason(f"the fault was seen in {mode} requests", "Leave the stream mode as it was.")
    if accepted := [code for code in rerun.codes if code in options.accept]:
        yield Reason(f"{listed(accepted)} is what was to be retested", "Leave it out of --accept.")
