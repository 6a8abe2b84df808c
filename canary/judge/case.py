"""What failed. `verify`, the watch, the repro script and the disclosure all start from this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from canary.judge import stats
from canary.judge.fleet import Replica
from canary.judge.judge import Judge
from canary.judge.retest import TRIALS_TO_CLEAR
from canary.judge.run_index import RunIndex
from canary.judge.safe_length import is_of_a_length
from canary.model.events import LENGTH_TRIAL, LENGTHS, OF_PLAIN_PROMPTS, Experiment
from canary.model.finding import Finding
from canary.model.observation import Observation, ids

_SHORT = 512  # tokens; prompts up to this length are cheap enough for more trials
_FEWEST_SHORT_TRIALS = 59  # they see a fault in 5% of them, 95 times in 100
_MOST_TRIALS = 440  # bounds what it costs to retest a rare fault
_MOST_TRIALS_OF_A_LENGTH = _MOST_TRIALS // 4  # fewer, since long prompts cost more
_UNSEEN = 0.01  # the chance that is accepted of not seeing the fault again

_Subject = tuple[int | None, int]  # what a case is about: a length, or else an experiment's id


@dataclass(frozen=True)
class Case:
    """An experiment that failed, on one replica or on the whole engine."""

    experiment: Experiment  # that brings the fault about again
    failed: tuple[Observation, ...]
    replica: Replica | None  # where the fault can be laid on one
    is_only_the_origin: bool = False  # another case was cut down from it, and may lack the trigger

    @property
    def tokens(self) -> int | None:
        """The length, if that alone explains the fault."""
        return self.experiment.tokens

    @property
    def example(self) -> Observation:
        """The failed request that shows it best: a length trial, if any, and the shortest."""
        return min(self.failed, key=lambda seen: _rank(seen, self.experiment))

    def trials(self, run: RunIndex) -> int:
        """Returns how many trials it takes to show that the fault is gone.

        They must meet the usual standard, and see the fault 99 times in 100 even if a fix has only
        made it half as frequent. Short prompts are cheap, so they get a higher minimum, and many
        tenants get a trial each.
        """
        made = [t for t in run.trials_of(self.experiment) if t.request.role != "setup"]
        to_see_again = self._trials_to_see_again(made)
        if self.tokens:
            return max(TRIALS_TO_CLEAR, min(_MOST_TRIALS_OF_A_LENGTH, to_see_again))
        is_short = all(seen.tokens <= _SHORT for seen in (*made, *self.failed))
        fewest = _FEWEST_SHORT_TRIALS if is_short else TRIALS_TO_CLEAR
        tenants = self.experiment.params.get("tenants", 0)
        return int(max(fewest, self.experiment.trials, tenants, min(_MOST_TRIALS, to_see_again)))

    def _trials_to_see_again(self, made: list[Observation]) -> int:
        """Returns how many trials would see the fault at half its rate in these, or 0 if none."""
        faulty_answers = {seen.id for seen in self.failed if seen.answered}
        events = sum(trial.missed or trial.id in faulty_answers for trial in made)
        return stats.trials_to_see(events / len(made) / 2, _UNSEEN) if events else 0

    def beside(self, run: RunIndex) -> int:
        """Returns the fewest other requests that the engine was running when the fault struck.

        Each failed request is counted at its busiest. It is 0 if length alone explains the fault.
        """
        if self.tokens:
            return 0
        trials = run.trials_of(self.experiment)

        def most_while_it_ran(seen: Observation) -> int:
            """Returns the greatest overlap of any trial that began while this one ran."""
            meanwhile = (t for t in trials if seen.request.at <= t.request.at <= seen.response.at)
            return max((t.beside for t in meanwhile if t.was_accepted), default=0)

        return min(map(most_while_it_ran, self.failed[:_MOST_TRIALS]))

    def markers(self, run: RunIndex) -> int:
        """Returns how many markers a retest's prompts need, or 0 if one canary shows this fault.

        Markers are facts spread through a prompt, which asks for them all. They are needed if only
        a part of a prompt was lost, or if every failed request had them and none tested a length.
        """
        are_all_lists = all(seen.request.markers for seen in self.failed)
        is_in_part = any(map(run.lost_some_pages, self.failed))
        is_in_traffic = not any(map(is_of_a_length, self.failed))
        return run.history.markers if is_in_part or (are_all_lists and is_in_traffic) else 0


def cases_of(judge: Judge, findings: Sequence[Finding]) -> list[Case]:
    """Returns a case for each length or experiment, on each replica. Proof comes first."""
    cases = _grouped_into_cases(judge, {n for finding in findings for n in finding.requests})
    cases += [origin for case in cases for origin in _origins(judge.run, case)]
    proof = {request for finding in findings if finding.leaks for request in finding.requests}
    return sorted(cases, key=lambda case: proof.isdisjoint(ids(case.failed)))


def _grouped_into_cases(judge: Judge, requests: set[int]) -> list[Case]:
    """Groups failed requests by their length or experiment, and by the replica to blame."""
    experiments: dict[_Subject, Experiment] = {}
    failed: dict[tuple[_Subject, Replica | None], list[Observation]] = {}
    for number in sorted(requests):
        seen = judge.run.history.observations[number]
        if not (experiment := _experiment_behind(judge.run, seen)):
            continue  # the history has lost that line
        subject = (experiment.tokens, 0 if experiment.tokens else experiment.id)
        experiments.setdefault(subject, experiment)
        replica = _replica_to_blame(judge, seen, experiment)
        failed.setdefault((subject, replica), []).append(seen)
    return [
        Case(experiments[subject], tuple(answers), replica)
        for (subject, replica), answers in failed.items()
    ]


def clearest_case(judge: Judge, finding: Finding) -> Case | None:
    """Returns the case whose failed request best shows a finding, or None if it has none.

    A case that was only the starting point for a smaller one is passed over.
    """
    cases = (case for case in cases_of(judge, [finding]) if not case.is_only_the_origin)

    def rank(case: Case) -> tuple[object, ...]:
        """Ranks a case as its example, but prefers traffic that failed every time.

        That surely has the trigger, and traffic that fails less often may not.
        """
        is_no_length_trial, is_explained, *size = _rank(case.example, case.experiment)
        always_fails = 1 < len(case.failed) == len(judge.run.trials_of(case.experiment))
        return is_no_length_trial, is_explained, is_no_length_trial and not always_fails, *size

    return min(cases, key=rank, default=None)


def _rank(seen: Observation, experiment: Experiment) -> tuple[bool, bool, int, int]:
    """Returns a key by which the best example of a fault sorts first.

    Requests that tested a length come first. Then the experiment's own come before those that it
    was cut down from, shorter before longer, and earlier before later.
    """
    return seen.request.role != LENGTH_TRIAL, seen.id in experiment.explains, seen.tokens, seen.id


def _experiment_behind(run: RunIndex, seen: Observation) -> Experiment | None:
    """Returns the experiment that would repeat a failed request, if the history has one.

    For a pattern of traffic, that is its own or one cut down from it. Any other request gets one
    that sends just its length and layout or, if it is short and tested no length, that of plain
    prompts.
    """
    history = run.history
    cause = seen.after if seen.request.role == "bystander" and seen.after else seen
    plain = history.experiments.get(OF_PLAIN_PROMPTS)
    experiment = history.experiment_of(seen.id) or plain
    if not experiment or (not experiment.tokens and experiment.id != OF_PLAIN_PROMPTS):
        return experiment
    if run.is_short(cause.tokens) and not is_of_a_length(cause):
        return plain
    params = {"tokens": [str(cause.tokens)], "layouts": [cause.request.layout]}
    of_its_length = {"check": LENGTHS, "params": params, "tokens": cause.tokens}
    return history.of_length.get(cause.tokens, experiment).model_copy(update=of_its_length)


def _replica_to_blame(judge: Judge, seen: Observation, experiment: Experiment) -> Replica | None:
    """Returns the replica on which to test this failure again, or None for the whole engine.

    A failure at a length goes to the replica that answered, unless that was a fallback or another
    model. Any other goes to whoever answered, if that one was found faulty by itself.
    """
    replica = judge.run.fleet.separate_replica_of(seen)
    if replica and experiment.tokens:
        return None if replica.stands_in else replica
    return replica if replica in judge.faulty_from else None


def _origins(run: RunIndex, shrunk: Case) -> Iterator[Case]:
    """Yields a case for each experiment that failed first, and was cut down to `shrunk`.

    It yields none if the smaller experiment failed too, since that surely has the trigger, unless
    plain requests were failing by then as well.
    """
    experiment = shrunk.experiment
    numbers = {seen.request.experiment for seen in shrunk.failed}
    if experiment.explains and (experiment.outlasts_its_trigger or experiment.id not in numbers):
        for number in sorted(numbers - {experiment.id}):
            failed = tuple(seen for seen in shrunk.failed if seen.request.experiment == number)
            origin = run.history.experiments[number]
            yield Case(origin, failed, shrunk.replica, is_only_the_origin=True)
