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
from canary.scanning.planning.rerun import Rerun, rerun_of
from canary.scanning.sending.replicas import trials_for_each

# Saved options that say how to test. Keys, headers and URLs never come from a saved run.
_INHERITED = (
    *("tenants", "replicas", "replica_header", "answers_as", "stream", "body", "variant"),
    *("dialect", "strict", "echo_only", "accept"),
)


async def plan_verification(
    failed: History, url: str, options: Options, expect: str | None
) -> Plan:
    if expect not in (None, *retest.EXPECTABLE):
        raise UsageError(f"cannot expect {expect!r}; {nearest(expect, retest.EXPECTABLE)}")
    if options.skip:
        raise UsageError("verify: skip does not apply, since all that failed must be made again")
    judge, start = Judge(RunIndex(failed)), failed.start
    rerun = rerun_of(judge, verdict_of(judge))
    if expect and not rerun.lengths:
        raise UsageError(f"--expect is about lengths, and run {start.run} failed at none")

    tables = [{"kind": "plant"}, rerun.steps[0]] if rerun.lengths else []
    tables += [{"kind": "overflow"}] * (bool(rerun.lengths) or builds_on_overflow(rerun))
    tables += [*rerun.of_traffic, *[{"kind": "ladder"}] * bool(rerun.lengths)]
    probe = Probe("verify", steps_from(tables, f"run {start.run}"))

    options = with_saved(start, url, options)
    plan = await make_plan(url, options, probe, hints_from(judge), usual_model=start.model)
    asked = rerun.retest_at([probe.number_of(table) for table in rerun.steps])
    unsent = {name.lower() for name in start.options.get("header", [])}
    unsent -= {line.partition(":")[0].strip().lower() for line in options.header}
    return replace(
        plan,
        budget=_budget_to_clear(rerun, plan),
        retest=asked.model_copy(update={"expect": expect, "must_clear": True}),
        unfit=tuple(why_unfit(rerun, plan)),
        notes=tuple(f"run {start.run} also sent the header {name}" for name in sorted(unsent)),
    )


def _budget_to_clear(rerun: Rerun, plan: Plan) -> int:
    """Returns the user's cap or else the default, with room for each replica to get its trials."""
    replicas = max(len(rerun.retest.fleet), plan.options.replicas)
    if plan.options.token_cap is not None or replicas == 1:
        return plan.budget
    each = sum(rerun.lengths) + len(rerun.steps) * SHORT_REQUEST
    return plan.budget + trials_for_each(replicas, TRIALS_TO_CLEAR) * each


def builds_on_overflow(rerun: Rerun) -> bool:
    return any(installed_steps()[table["kind"]].follows for table in rerun.of_traffic)


def with_saved(start: Start, url: str, given: Options) -> Options:
    saved = {name: start.options[name] for name in _INHERITED if name in start.options}
    if (trials := start.options.get("trials")) and trials > TRIALS:
        saved["trials"] = trials  # fewer than usual may have found the fault by luck
    fields = given.model_dump(exclude_unset=True)
    if "body" in start.withheld and "body" in fields:
        fields["body"] = merged(saved.get("body", {}), fields["body"])
    for name in start.withheld:
        blanked = list(_blanked((saved | fields).get(name)))
        if blanked or (name not in fields and not _has_the_same_route(start, url, saved | fields)):
            which = f"the field {listed(blanked)}" if blanked else "a secret field"
            raise UsageError(
                f"run {start.run} sent {which} in --{name}, and did not save its value; "
                f"pass --{name} again, as you did then"
            )
    return Options.model_validate(saved | fields)


def _has_the_same_route(start: Start, url: str, options: dict[str, Any]) -> bool:
    """Then the headers and the query account for all that the run did not save."""
    digest = Endpoint(url, Options.model_validate(options)).route_digest(start.run)
    return bool(start.route) and digest == start.route


def _blanked(value: Any) -> Iterator[str]:
    for name, each in value.items() if isinstance(value, dict) else ():
        is_blank = HIDDEN in (each if isinstance(each, list) else [each])
        yield from [repr(name)] if is_blank else _blanked(each)
    for each in value if isinstance(value, list | tuple) else ():
        yield from _blanked(each)


def why_unfit(rerun: Rerun, plan: Plan) -> Iterator[Reason]:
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
