"""The experiment behind a run's first finding, made again in a rehearsal."""

from dataclasses import dataclass
from typing import Any, Self

from canary import registry
from canary.config.options import Options
from canary.dialects.encoding import Encoder
from canary.judge.results import Need
from canary.judge.safe_length import is_of_a_length
from canary.loops import wait_for
from canary.model.events import Experiment, Layout
from canary.model.observation import Observation
from canary.render.judged import Judged
from canary.sending.rehearsal import Rehearsal
from canary.sending.scale import Scale

_SHAPING = ("tenants", "stream", "echo_only", "replicas")  # the options that shape an experiment


@dataclass(frozen=True)
class Case:
    run: Judged
    failed: Observation
    experiment: Experiment
    check: Any

    @classmethod
    def of(cls, run: Judged) -> Self | None:
        """The shortest answer that the finding names. A probe goes before any other."""
        history, findings = run.history, run.verdict.findings
        if not findings or not findings[0].requests:
            return None
        named = [history.observations[request] for request in findings[0].requests]
        explained = {n for each in history.experiments.values() for n in each.explains}
        failed = min(named, key=lambda s: (s.request.role != "probe", s.id in explained, s.tokens))
        if not (experiment := history.experiment_of(failed.id)):
            return None
        if experiment.tokens or (experiment.optional and not run.judge.run.is_short(failed.tokens)):
            length = {"tokens": [str(failed.tokens)], "layouts": [failed.request.layout]}
            its_own = {"check": "lengths", "params": length, "tokens": failed.tokens}
            is_long = is_of_a_length(failed) or not run.judge.run.is_short(failed.tokens)
            experiment = (
                experiment.model_copy(update=its_own) if is_long else history.experiments[1]
            )
        return cls(run, failed, experiment, registry.claim_of(experiment))

    @property
    def encoder(self) -> Encoder:
        """Secrets were not saved, so they are blank in its bodies."""
        start, calibration = self.run.history.start, self.run.history.calibration
        dialect, options = registry.dialects()[start.dialect](), self._options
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
        return self.encoder.dialect.routes("/v1/ai", self.run.history.start.model or "MODEL")[-1]

    @property
    def _options(self) -> Options:
        saved = self.run.history.start.options
        kept = (*_SHAPING, "body", "variant")
        return Options.model_construct(**{name: saved[name] for name in kept if name in saved})

    def lab(self) -> Rehearsal:
        run, history = self.run.judge.run, self.run.history
        edge = self.run.verdict.edge or run.short or self.failed.tokens
        context = run.context or max(edge, self.failed.tokens)
        scale = Scale(self._options, history.hints, context, edge, run.fleet.size)
        return Rehearsal(scale, history, self.encoder.dialect, history.start.accounts)

    @property
    def _list_layout(self) -> Layout:
        """That of the failed request, or else of its experiment's lists, if it had any."""
        trials = (self.failed, *self.run.judge.run.trials_of(self.experiment))
        return next((each.request.layout for each in trials if each.request.markers), "quoted")

    def rehearse(self, need: Need) -> Rehearsal:
        lab = self.lab()
        lab.role = "match" if need.role == "match" else "trial"
        with lab.asking_as(self._list_layout):
            if need.role == "control":
                wait_for(lab.ask(lab.prompts.short, need.layout or "quoted", role="control"))
            else:
                wait_for(self.check.rehearse(lab, need))
        return lab
