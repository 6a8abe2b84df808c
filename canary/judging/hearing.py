"""The judging of one experiment. `Hearing.rule` lists its stages in order."""

from dataclasses import replace

from canary.history.events import PLACES, Experiment
from canary.judging import cliff, shared_cache, shortfall, stats, unread
from canary.judging.finding import Finding, ids, lengths_of
from canary.judging.misses import Misses, trials_to_clear_a_lone_sign
from canary.judging.obstacles import Obstacle
from canary.judging.reading import Answer
from canary.judging.rulings import Faulty, Need, Ruling, Sound, Undecided
from canary.judging.signs import Signs
from canary.text import counted

_STANDS_OUT = 4  # misses in one place, before their cause is looked for
_FEWEST_TO_GIVE_UP = 256  # trials


class Hearing:
    """Each stage either rules, or returns None to pass the experiment to the next."""

    def __init__(self, signs: Signs, experiment: Experiment) -> None:
        self._signs, self._survey, self._experiment = signs, signs.survey, experiment
        self._trials = trials = signs.survey.trials_of(experiment)
        self._with_evidence = len(shortfall.with_evidence(experiment, trials))
        # A weak model can miss a canary in one place of a long prompt, and not of a short one.
        # It has no such excuse for a quoted canary, or beside controls as long as the trials.
        places = PLACES if experiment.controls == "control" else ()
        self._placed = self._misses([t for t in trials if t.request.layout in places])
        self._direct = self._misses([t for t in trials if t.request.layout not in places])
        self._odd = [
            trial
            for trial in trials
            if trial.reading == "miscounted" or trial.request.id in signs.speed.too_fast
        ]

    def _misses(self, trials: list[Answer]) -> Misses:
        return Misses(self._survey, self._experiment, trials)

    def rule(self, weak_model: bool, elsewhere: Finding | None) -> Ruling:
        """`elsewhere` is a finding of unread answers at another length."""
        return (
            self._fault()
            or self._same_fault(elsewhere)
            or self._doubt_of_speed_or_count()
            or self._model_cannot_do_it()
            or self._doubt_of(self._direct, self._experiment.trials)
            or self._weigh_placed_misses(weak_model)
            or self._shortfall()
            or self._sound(self._placed if self._placed.trials.total else self._direct)
        )

    def _fault(self) -> Faulty | None:
        alarm_of = self._signs.alarm_of
        alarming = [trial for trial in self._trials if trial.request.id in alarm_of]
        if alarming and not any(trial.missed for trial in alarming):
            return Faulty(alarm_of[alarming[0].request.id])
        if alarming or self._direct.chance <= stats.SURE:
            return Faulty(unread.finding(self._experiment, self._misses(self._trials)))
        return None

    def _same_fault(self, elsewhere: Finding | None) -> Faulty | None:
        """Once one length is faulty, another that is never read belongs to the same window."""
        misses = self._misses(self._trials)
        if elsewhere and self._experiment.tokens and 2 <= len(misses.missed) == misses.trials.total:
            return Faulty(elsewhere.model_copy(update={"requests": ids(misses.missed)}))
        return None

    def _doubt_of_speed_or_count(self) -> Undecided | None:
        if not self._odd:
            return None
        speed, odd = self._signs.speed, self._odd
        fast = [trial.request.id for trial in odd if trial.request.id in speed.too_fast]
        what = "began too soon" if fast else "came with a wrong token count"
        seen = f"{counted(len(odd), 'answer')} at {lengths_of(odd)} {what}"
        lacking = trials_to_clear_a_lone_sign(self._experiment.trials) - self._with_evidence
        if fast and (floor := speed.floor_to_remeasure(fast[0])):
            return self._doubt(seen, Need("floor", tokens=floor.tokens), odd)
        if len(odd) > 1 or lacking > 0:
            return self._doubt(seen, Need("trial", max(1, len(self._trials) // 8)), odd)
        return None

    def _model_cannot_do_it(self) -> Undecided | None:
        controls = self._direct.controls
        if self._experiment.controls == "control" or controls.total < 8 or controls.rate < 0.5:
            return None
        cause = f"the model missed the canary in {controls} controls, so a miss shows nothing"
        return Undecided(Obstacle(cause, "Try a stronger model."), excuse="excused")

    def _doubt_of(self, misses: Misses, planned: int) -> Undecided | None:
        if not (need := misses.need(planned, self._with_evidence)):
            return None
        return self._doubt(unread.describe(self._experiment, misses), need, misses.missed)

    def _weigh_placed_misses(self, weak_model: bool) -> Ruling | None:
        placed, direct, planned = self._placed, self._direct, self._experiment.trials
        reasoned_too_long = sum(
            trial.reading == "clipped" and trial.response.only_reasoning
            for trial in self._trials
            if trial.request.layout in PLACES
        )
        if reasoned_too_long > 2 + placed.trials.total and not placed.missed:
            return self._rely_on_quoting(planned)
        if not (doubt := self._doubt_of(placed, planned)):
            return None
        if weak_model:
            return self._rely_on_quoting(planned)
        if placed.are_explained:
            return doubt
        if len(placed.missed) >= 2 and direct.trials.total < len(placed.missed):
            # If the quoting question misses too, the model is not to blame.
            return self._doubt_with(doubt, Need("trial", 1, "quoted"))
        worst = placed.worst
        is_clear = worst.trials.total >= 3 * _STANDS_OUT or placed.chance <= 100 * stats.SURE
        if (
            worst.trials.events < _STANDS_OUT
            or not is_clear
            or placed.controls_lacking(in_doubt=True)
        ):
            return doubt
        return self._model_or_engine(doubt)

    def _model_or_engine(self, doubt: Undecided) -> Ruling:
        """The open question clearly misses. Its cause is the model only if nothing else shows."""
        placed = self._placed
        to_see_it = stats.trials_to_see(placed.trials.rate, unseen=0.001)
        quoted = self._rely_on_quoting(max(self._experiment.trials, to_see_it))
        if not isinstance(quoted, Sound):
            return quoted
        worst = placed.worst
        trials = [trial for trial in self._trials if trial.request.layout == worst.layout]
        match cliff.find(self._survey, worst, trials):
            case cliff.Cliff() as found:
                return Faulty(unread.finding_at_cliff(placed, found))
            case Need() as need:
                return self._doubt_with(doubt, need)
        return quoted

    def _rely_on_quoting(self, planned: int) -> Ruling:
        direct = self._direct
        if doubt := self._doubt_of(direct, planned):
            return doubt
        if (lacking := planned - direct.trials.total) > 0:
            seen = f"the open question went unanswered at {lengths_of(self._trials)}"
            if self._placed.missed:
                seen = unread.describe(self._experiment, self._placed)
            need = Need("trial", min(lacking, max(1, direct.trials.total // 2)), "quoted")
            return self._doubt(seen, need, self._placed.missed)
        sees = direct.sees(planned, direct.trials.total)
        return Sound(sees, direct.lone_miss(planned), only_quoted=True)

    def _shortfall(self) -> Undecided | None:
        survey, experiment, trials = self._survey, self._experiment, self._trials
        if experiment.purpose == "warm" and shared_cache.warning(survey, experiment.step):
            # The step has its answer, and needs just one trial with evidence.
            experiment = experiment.model_copy(update={"trials": 1})
        over = bool(self._signs.unclean_limit) and (experiment.tokens or 0) > survey.edge
        if lack := shortfall.of_trials(survey, experiment, trials, over_unclean_limit=over):
            return lack
        if need := shortfall.of_start(experiment, trials):
            return self._doubt("no answer showed that the start of the prompt was read", need, [])
        if need := shortfall.of_controls(survey, experiment, trials):
            return self._doubt("too few controls were sent to state the power", need, [])
        return None

    def _sound(self, misses: Misses) -> Sound:
        planned = self._experiment.trials
        lone = self._placed.lone_miss(planned) or self._direct.lone_miss(planned)
        sees = max(each.sees(planned, self._with_evidence) for each in (misses, self._direct))
        if self._odd:
            sees = max(sees, stats.rarest_seen(0, planned))
        return Sound(sees, lone or next(iter(self._odd), None))

    def _doubt(self, seen: str, need: Need, signs: list[Answer]) -> Undecided:
        next_step = "Scan again with a larger --budget, or with more --trials."
        if signs:
            seen += "; that is too much to pass, and too little to be sure of"
        lacking = max(need.count, 12, len(self._trials)) if signs else int(need.role == "trial")
        undecided = Undecided(Obstacle(seen, next_step), None, lacking, tuple(signs))
        return self._doubt_with(undecided, need)

    def _doubt_with(self, doubt: Undecided, need: Need) -> Undecided:
        experiment, trials = self._experiment, self._trials
        gives_up = len(trials) >= max(_FEWEST_TO_GIVE_UP, 10 * experiment.trials)
        if need.role == "trial" and (
            gives_up or shortfall.cannot_go_on(self._survey, experiment, trials)
        ):
            return replace(doubt, need=None)
        return replace(doubt, need=need)
