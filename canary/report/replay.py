"""The experiment behind a run's first finding, made again in a dry run."""

from dataclasses import dataclass
from typing import Any, Self

from canary.checks.engine_size import EngineSize
from canary.checks.generated.interruptions import Interruptions
from canary.client.dialects.base import installed_dialects
from canary.client.dialects.encoding import Encoder
from canary.common.loops import wait_for
from canary.config.options import Options
from canary.judge import installed
from canary.judge.case import Case, clearest_case
from canary.judge.results import FollowUp
from canary.model.events import Experiment, Layout
from canary.model.observation import Observation
from canary.report.judged import Judged
from canary.scanning.dry_run import DryRun

_SHAPING = ("tenants", "stream", "echo_only", "replicas")  # the options that shape an experiment


@dataclass(frozen=True)
class Replay:
    """A case, with all that it takes to write its requests again."""

    run: Judged
    case: Case
    check: Any  # the case's check, with the parameters that it ran with

    @classmethod
    def of(cls, run: Judged) -> Self | None:
        """Returns what is needed to rebuild the requests behind the run's first finding.

        It is None if no request showed one. Raises UsageError if its check is not installed.
        """
        findings = run.verdict.findings
        case = clearest_case(run.judge, findings[0]) if findings else None
        if not case:
            return None
        check: Any = installed.logic_of(case.experiment)
        return cls(run, case, check.as_it_ran(run.judge.run, case.experiment))

    @property
    def experiment(self) -> Experiment:
        return self.case.experiment

    @property
    def failed(self) -> Observation:
        """The request to repeat, which is the best example of the fault.

        If that is a bystander, another tenant's request sent just after a refusal, it is the
        refused request that is repeated.
        """
        seen = self.case.example
        return seen.after if seen.request.role == "bystander" and seen.after else seen

    @property
    def needs_a_bystander(self) -> bool:
        """Whether the fault shows in another tenant's request, just after this one is refused."""
        sent = self.run.history.requests.values()
        is_followed = any(r.role == "bystander" and r.after == self.failed.id for r in sent)
        return is_followed and not self.failed.answered

    @property
    def interruptions(self) -> Interruptions | None:
        """The hang-ups and refusals that went before the fault, if any did."""
        return Interruptions.before(self.run.judge.run, [self.case])

    @property
    def encoder(self) -> Encoder:
        """An encoder of bodies like the run's. Secrets were not saved, so they are blank."""
        start, calibration = self.run.history.start, self.run.history.calibration
        dialect = installed_dialects()[start.dialect]()
        options = self._options
        return Encoder(
            dialect,
            start.model,
            options.body,
            options.variants,
            options.stream,
            calibration.limit_field if calibration else dialect.limit_fields[0],
            calibration.refused if calibration else (),
            self.run.history.less_thinking,
            draw=lambda words: f"<picture>{words}</picture>",
        )

    @property
    def route(self) -> str:
        """The path that requests go to, under a base URL that ends with the API's version."""
        return self.encoder.dialect.routes("/v1/ai", self.run.history.start.model or "MODEL")[-1]

    @property
    def _options(self) -> Options:
        """Those of the run's options that shape its requests."""
        saved = self.run.history.start.options
        kept = (*_SHAPING, "body", "variant")
        return Options.model_construct(**{name: saved[name] for name in kept if name in saved})

    def new_dry_run(self) -> DryRun:
        """Returns an empty dry run, which notes a check's requests and sends none.

        It assumes the limits that the run found. If the longest readable prompt (`edge`) or the
        context is unknown, a length that the run did send stands in for it.
        """
        run, history = self.run.judge.run, self.run.history
        edge = self.run.verdict.edge or run.short or self.failed.tokens
        context = run.context or max(edge, self.failed.tokens)
        engine_size = EngineSize(self._options, history.hints, context, edge, run.fleet.size)
        return DryRun(engine_size, history, self.encoder.dialect, history.start.accounts)

    @property
    def _list_layout(self) -> Layout:
        """The form of prompts that ask for a list of facts (markers), as the experiment sent them.

        It is the failed request's, or else another trial's. If none had markers it is "quoted",
        which asks for no list.
        """
        trials = (self.failed, *self.run.judge.run.trials_of(self.experiment))
        return next((each.request.layout for each in trials if each.request.markers), "quoted")

    def send_for_script(self, follow_up: FollowUp) -> DryRun:
        """Returns a new dry run that has noted, unsent, the requests that `follow_up` asks for.

        Its role is "trial" for the check's test requests, "match" for the same without their
        trigger, or "control" for one short, plain prompt.
        """
        lab = self.new_dry_run()
        lab.role = "match" if follow_up.role == "match" else "trial"
        with lab.asking_as(self._list_layout):
            if follow_up.role == "control":
                wait_for(lab.ask(lab.prompts.short, follow_up.layout or "quoted", role="control"))
            else:
                wait_for(self.check.send_for_script(lab, follow_up))
        return lab
