"""The judge: it finds each experiment faulty, sound or undecided.

A live run asks it what to send next, and a saved run asks it for the verdict. Both get the same
rulings, since these depend on the history alone.
"""

from canary.history.events import Experiment, ExperimentKey
from canary.judging.finding import Finding, ids
from canary.judging.hearing import Hearing
from canary.judging.obstacles import Obstacle
from canary.judging.reading import Answer
from canary.judging.rulings import Faulty, Ruling, Sound, Undecided
from canary.judging.signs import Signs
from canary.judging.survey import Survey

_FIRST_CODES = ("foreign-canary", "foreign-fragment", "token-count", "unread-prompt")


class Judge:
    """A snapshot: make a new one after more answers have come."""

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.signs = Signs(survey)
        experiments = survey.evidence.experiments
        self.rulings: dict[ExperimentKey, Ruling] = {
            key: self._rule(experiment) for key, experiment in experiments.items()
        }
        # What one length shows of the model or the engine need not be shown again at each.
        weak = any(isinstance(r, Sound) and r.only_quoted == "weak" for r in self.rulings.values())
        unread = next(
            (
                ruling.finding
                for key, ruling in self.rulings.items()
                if isinstance(key, int) and isinstance(ruling, Faulty)
                if ruling.finding not in self.signs.alarms
            ),
            None,
        )
        for key, ruling in self.rulings.items():
            if (weak or unread) and isinstance(ruling, Undecided) and ruling.signs:
                self.rulings[key] = self._rule(experiments[key], weak, unread)

    def _rule(
        self, experiment: Experiment, weak_model: bool = False, elsewhere: Finding | None = None
    ) -> Ruling:
        try:
            return Hearing(self.signs, experiment).rule(weak_model, elsewhere)
        except Exception as error:  # a judge that crashes has passed nothing
            cause = f"the judge failed with {type(error).__name__} (check-failed)"
            return Undecided(Obstacle(cause, "Please report this fault, with the history."))

    @property
    def findings(self) -> list[Finding]:
        """One for each code. The first gives the verdict its reason."""
        by_code: dict[str, Finding] = {}
        ruled = [ruling.finding for ruling in self.rulings.values() if isinstance(ruling, Faulty)]
        for finding in [*self.signs.alarms, *ruled]:
            first = by_code.setdefault(finding.code, finding)
            requests = tuple(sorted({*first.requests, *finding.requests}))
            by_code[finding.code] = first.model_copy(update={"requests": requests})
        return [by_code.pop(code) for code in _FIRST_CODES if code in by_code] + [*by_code.values()]

    @property
    def suspects(self) -> list[Answer]:
        """The answers that a finding names, or that nothing has accounted for."""
        named = {request for finding in self.findings for request in finding.requests}
        for ruling in self.rulings.values():
            named.update(ids(ruling.signs) if isinstance(ruling, Undecided) else ())
        return [self.survey.answers[request] for request in sorted(named)]
