"""The judging of one experiment. `Hearing.rule` lists its stages in order."""

from dataclasses import replace

from canary.history.events import Experiment
from canary.judging import cliff, load_errors, shared_cache, shortfall, stats, unread
from canary.judging.answers import Answers
from canary.judging.finding import Finding, ids, lengths_of
from canary.judging.misses import (
    FEWEST_CONTROLS_IN_DOUBT,
    TOO_WEAK,
    Misses,
    trials_to_clear_a_lone_sign,
)
from canary.judging.obstacles import Obstacle
from canary.judging.reading import Answer, tally
from canary.judging.rulings import Fallback, Faulty, Need, Ruling, Sound, Undecided
from canary.judging.signs import Signs
from canary.text import counted

_STANDS_OUT = 4  # misses in one place, before their cause is looked for
_FAR_APART = 3  # times the other replicas' rate of misses
# Trials. A run of bad luck with a model that declines can take several hundred to even out.
_FEWEST_TO_GIVE_UP = 1024


def _asks_openly(trial: Answer) -> bool:
    return trial.request.layout != "quoted"


class Hearing:
    """Each stage either rules, or returns None to pass the experiment to the next."""

    def __init__(
        self, signs: Signs, survey: Answers, experiment: Experiment, trials: list[Answer]
    ) -> None:
        """`survey` holds the answers of the whole run, or those of one replica."""
        self._signs, self._survey, self._experiment = signs, survey, experiment
        self._trials = trials
        self._with_evidence = len(shortfall.with_evidence(experiment, trials))
        # A weak model can miss the open question in a long prompt. It has no such excuse for
        # missing a canary that the question quotes.
        # Nor has it any where its controls match the trials in all but their trigger.
        is_matched = experiment.controls == "match"
        strict = [t for t in trials if is_matched or t.request.layout == "quoted"]
        self._quoted = self._misses(strict)
        self._open = self._misses([] if is_matched else [t for t in trials if _asks_openly(t)])
        self._odd = [
            trial
            for trial in trials
            if trial.reading == "miscounted"
            or trial.request.id in signs.too_fast
            or trial.request.id in signs.replayed
        ]

    def _misses(self, trials: list[Answer]) -> Misses:
        return Misses(self._survey, self._experiment, trials)

    def rule(self, weak_model: bool, elsewhere: Finding | None) -> Ruling:
        """`elsewhere` is a finding of unread answers at another length."""
        return (
            self._fault()
            or self._same_fault(elsewhere)
            or self._doubt_of_speed_or_count()
            or load_errors.rule(self._survey, self._experiment, self._trials)
            or self._excuse_of_format_1()
            or self._excuse_of_weak_controls()
            or self._doubt_of(self._quoted, self._experiment.trials)
            or self._weigh_open_misses(weak_model)
            or self._shortfall()
            or self._sound()
        )

    def _fault(self) -> Faulty | None:
        alarm_of = self._signs.alarm_of
        alarming = [trial for trial in self._trials if trial.request.id in alarm_of]
        is_matched = self._experiment.controls == "match"
        if alarming and (is_matched or not any(trial.missed for trial in alarming)):
            return Faulty(alarm_of[alarming[0].request.id])
        if self._open.has_twins and self._open.chance <= stats.SURE:
            return Faulty(unread.finding(self._experiment, self._open))
        if alarming or self._quoted.chance <= stats.SURE:
            return Faulty(unread.finding(self._experiment, self._misses(self._trials)))
        return None

    def _same_fault(self, elsewhere: Finding | None) -> Faulty | None:
        """Once one length is faulty, another that is never read belongs to the same window."""
        if not elsewhere or not self._experiment.tokens:
            return None
        misses = self._misses(self._trials)
        if 2 <= len(misses.missed) == misses.trials.total:
            return Faulty(elsewhere.model_copy(update={"requests": ids(misses.missed)}))
        return None

    def _doubt_of_speed_or_count(self) -> Undecided | None:
        if not self._odd:
            return None
        signs, odd = self._signs, self._odd
        fast = [trial.request.id for trial in odd if trial.request.id in signs.too_fast]
        what = "began too soon" if fast else "came with a wrong token count"
        if odd[0].request.id in signs.replayed:
            what = "came from a cache that another request had filled"
        seen = f"{counted(len(odd), 'answer')} at {lengths_of(odd)} {what}"
        lacking = trials_to_clear_a_lone_sign(self._experiment.trials) - self._with_evidence
        quoted = self._quoted
        has_enough_misses = quoted.trials.events >= stats.FEWEST_EVENTS
        if has_enough_misses and (controls := quoted.controls_lacking(in_doubt=True)):
            return self._doubt(seen, controls, odd)  # they may decide it, for far less than a floor
        if fast and (floor := signs.speed_of(fast[0]).floor_to_remeasure(fast[0])):
            return self._doubt(seen, Need("floor", tokens=floor.tokens), odd)
        if len(odd) > 1 or lacking > 0:
            return self._doubt(seen, Need("trial", max(1, len(self._trials) // 8)), odd)
        return None

    def _excuse_of_format_1(self) -> Undecided | None:
        """Its `depth` step asked for three canaries at once, which small models cannot list."""
        controls = self._quoted.controls
        if self._experiment.controls != "span-control" or controls.rate <= 0.3:
            return None
        cause = f"the model missed it in {controls} short controls, so a miss shows nothing"
        return Undecided(Obstacle(cause, "Scan again."), excuse="excused")

    def _excuse_of_weak_controls(self) -> Undecided | None:
        trials, controls = self._quoted.trials, self._quoted.controls
        is_weak = controls.total >= FEWEST_CONTROLS_IN_DOUBT and controls.rate >= TOO_WEAK
        if self._experiment.controls != "match" or not is_weak or not trials.events:
            return None
        if stats.chance_at_one_look(trials, controls) <= stats.UNSEEN:
            return None
        cause = f"{controls} controls missed too, so only another's canary could show a fault"
        return Undecided(Obstacle(cause, "Try a stronger model."), excuse="excused")

    def _doubt_of(self, misses: Misses, planned: int) -> Undecided | None:
        if not (need := misses.need(planned, self._with_evidence)):
            return None
        return self._doubt(unread.describe(self._experiment, misses), need, misses.missed)

    def _weigh_open_misses(self, weak_model: bool) -> Ruling | None:
        misses, planned = self._open, self._experiment.trials
        if cause := self._cannot_answer_openly():
            return self._rely_on_quoting(planned, cause)
        doubt = self._doubt_of(misses, planned)
        if not doubt or misses.has_twins:
            return doubt
        if weak_model and not self._longer_prompts_do_better() and not self._peers_do_better():
            return self._rely_on_quoting(planned, "weak")
        if misses.are_explained:
            return doubt
        if len(misses.missed) >= 2 and self._quoted.trials.total < len(misses.missed):
            # If the quoting question misses too, the model is not to blame.
            return self._doubt_with(doubt, Need("trial", 1, "quoted"))
        worst = misses.worst.trials
        is_clear = worst.total >= 3 * _STANDS_OUT or misses.chance <= 100 * stats.SURE
        if worst.events < _STANDS_OUT or not is_clear or misses.controls_lacking(in_doubt=True):
            return doubt
        return self._unlike_its_peers(doubt) or self._model_or_engine(doubt)

    def _cannot_answer_openly(self) -> Fallback | None:
        misses, twins = self._open, self._open.controls
        reasoned_too_long = sum(
            trial.reading == "clipped" and trial.response.only_reasoning
            for trial in self._trials
            if trial.request.layout != "quoted"
        )
        if reasoned_too_long > 2 + misses.trials.total and not misses.missed:
            return "reasons"
        if misses.has_twins and twins.total >= FEWEST_CONTROLS_IN_DOUBT and twins.rate >= TOO_WEAK:
            is_alike = stats.chance_at_one_look(misses.trials, twins) > stats.UNSEEN
            return "twins" if is_alike else None
        return None

    def _longer_prompts_do_better(self) -> bool:
        """Then the model's weakness, which grows with length, cannot explain these misses."""
        worst, tokens = self._open.worst, self._open.missed[0].tokens
        longer = tally(
            probe
            for probe in self._survey.probes
            if probe.tokens > tokens and probe.request.layout == worst.layout
        )
        return stats.chance_at_one_look(worst.trials, longer) <= 0.01

    def _misses_of_peers(self) -> stats.Tally:
        peers = self._survey.peers_of(self._experiment)
        return tally(peer for peer in peers if peer.request.layout == self._open.worst.layout)

    def _peers_do_better(self) -> stats.Tally | None:
        """Other replicas run the same model, so its weakness cannot set one far apart."""
        own, peers = self._open.worst.trials, self._misses_of_peers()
        return peers if peers.total and own.rate >= max(TOO_WEAK, _FAR_APART * peers.rate) else None

    def _unlike_its_peers(self, doubt: Undecided) -> Ruling | None:
        if not (peers := self._peers_do_better()):
            return None
        worst = self._open.worst
        if stats.chance_at_any_look(worst.trials, peers) <= stats.SURE:
            return Faulty(unread.finding_among_peers(self._open, peers))
        return self._doubt_with(doubt, Need("trial", 1, worst.layout))

    def _model_or_engine(self, doubt: Undecided) -> Ruling:
        """The open question clearly misses. Its cause is the model only if nothing else shows."""
        misses = self._open
        to_see_it = stats.trials_to_see(misses.trials.rate, unseen=0.001)
        quoted = self._rely_on_quoting(max(self._experiment.trials, to_see_it), "weak")
        if not isinstance(quoted, Sound):
            return quoted
        worst = misses.worst
        if worst.trials.rate < _FAR_APART * self._misses_of_peers().rate:
            return replace(quoted, only_quoted="peers")
        trials = [trial for trial in self._trials if trial.request.layout == worst.layout]
        match cliff.find(self._survey, worst, trials):
            case cliff.Cliff() as found:
                return Faulty(unread.finding_at_cliff(misses, found))
            case Need() as need:
                return self._doubt_with(doubt, need)
        return quoted

    def _rely_on_quoting(self, planned: int, cause: Fallback) -> Ruling:
        quoted = self._quoted
        if doubt := self._doubt_of(quoted, planned):
            return doubt
        if (lacking := planned - quoted.trials.total) > 0:
            seen = f"the open question went unanswered at {lengths_of(self._trials)}"
            if self._open.missed:
                seen = unread.describe(self._experiment, self._open)
            need = Need("trial", min(lacking, max(1, quoted.trials.total // 2)), "quoted")
            return self._doubt(seen, need, self._open.missed)
        sees = quoted.sees(planned, quoted.trials.total)
        return Sound(sees, quoted.lone_miss(planned), only_quoted=cause)

    def _shortfall(self) -> Undecided | None:
        survey, experiment, trials = self._survey, self._experiment, self._trials
        run = self._signs.survey
        if experiment.purpose == "warm" and shared_cache.warning(run, experiment.step):
            # The step has its answer, and needs just one trial with evidence.
            experiment = experiment.model_copy(update={"trials": 1})
        over = bool(self._signs.unclean_limit) and (experiment.tokens or 0) > run.edge
        if lack := shortfall.of_trials(
            survey, experiment, shortfall.as_planned(experiment, trials), over_unclean_limit=over
        ):
            return lack
        if need := shortfall.of_start(experiment, trials):
            return self._doubt("no answer showed that the start of the prompt was read", need, [])
        if need := shortfall.of_controls(survey, experiment, trials):
            return self._doubt("too few controls were sent to state the power", need, [])
        return None

    def _sound(self) -> Sound:
        experiment = self._experiment
        as_planned = shortfall.as_planned(experiment, self._trials)
        # The lead-in may never have met the fault, so it adds no power.
        planned = max(1, experiment.trials - experiment.lead_in)
        count = max(1, len(shortfall.with_evidence(experiment, as_planned)) - experiment.lead_in)
        bounds = [misses.sees(planned, count) for misses in (self._open, self._quoted)]
        if broken_off := shortfall.broken_off(self._trials):
            bounds.append(stats.rarest_seen(broken_off, count + broken_off))
        if self._odd:
            bounds.append(stats.rarest_seen(0, planned))
        lone = self._open.lone_miss(experiment.trials) or self._quoted.lone_miss(experiment.trials)
        return Sound(max(bounds), lone or next(iter(self._odd), None))

    def _doubt(self, seen: str, need: Need, signs: list[Answer]) -> Undecided:
        next_step = "Scan again with a larger --budget, or with more --trials."
        if signs:
            seen += "; that is too much to pass, and too little to be sure of"
        lacking = max(need.count, 12, len(self._trials)) if signs else int(need.role == "trial")
        undecided = Undecided(Obstacle(seen, next_step), None, lacking, tuple(signs))
        return self._doubt_with(undecided, need)

    def _doubt_with(self, doubt: Undecided, need: Need) -> Undecided:
        return replace(doubt, need=None if self._is_futile(need) else need)

    def _is_futile(self, need: Need) -> bool:
        survey, experiment, layout = self._survey, self._experiment, need.layout or "quoted"
        match need.role:
            case "trial":
                too_many = len(self._trials) >= max(_FEWEST_TO_GIVE_UP, 10 * experiment.trials)
                return too_many or shortfall.cannot_go_on(survey, experiment, self._trials)
            case "control":
                sent = survey.controls_of(experiment, layout)
            case "bisect":
                sent = survey.bisects(need.tokens or 0, layout)
            case "floor":
                return False  # `Speed` limits these
        return len(sent) >= 3 * _FEWEST_TO_GIVE_UP or shortfall.are_futile(sent, tally(sent).total)
