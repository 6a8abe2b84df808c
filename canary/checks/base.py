"""What every step of a probe is, and what every check is."""

import math
from abc import abstractmethod
from collections.abc import AsyncIterator, Mapping
from typing import Any, ClassVar, Self

from pydantic import AliasChoices, Field

from canary.checks.overflow.planting import prove_a_loss
from canary.checks.symptoms import FAILED, MISSED, OVERRAN
from canary.config.reading import Settings
from canary.config.units import Count, Tenants
from canary.errors import Withheld
from canary.judge import stats
from canary.judge.claim import Claim, Samples, Symptom
from canary.judge.reach import UNREACHED
from canary.judge.reasons import NO_ROOM, Reason, Untested, WhyUntested, why_not_taken
from canary.judge.results import Failed, Need, Passed, Result
from canary.loops import wait_for
from canary.model.events import GENERATE, MANAGE, Crowded, Experiment
from canary.model.finding import Code
from canary.sending.budget import SHORT_REQUEST, most_tokens
from canary.sending.lab import Lab
from canary.sending.listing import calibrate_markers
from canary.sending.rehearsal import Rehearsal
from canary.sending.replicas import each_replica_of, likely_trials
from canary.sending.scale import REPEATS, TENANTS, Cost, Forecast, Scale
from canary.sending.session import Session
from canary.sending.settle import send_shared, settle_accounts, settle_one

TRIALS = 110  # a fault that strikes 5% of them goes unseen once in 280 runs
OF_THE_EDGE = ("pool", "from_run", "resolution")  # options

_MOST_REHEARSED = 128
_MOST_STOCKED = 2048  # canaries; by then nearly every word is known, and needs no screening
_MOST_SCREENED_SINGLY = 512
_FIRST_CONTROLS = 3
_MOST_FIRST_CONTROLS, _MOST_THAT_MAY_FAIL = 12, 4


def _as_required(why: WhyUntested) -> Reason | Untested:
    """Returns the same cause with a remedy, since a retest cannot pass without its experiment."""
    remedy = "Verify with the keys and options that found the fault."
    if isinstance(why, Untested):
        return why._replace(remedy=why.remedy or remedy)
    return Reason(why, remedy) if isinstance(why, str) else why


def _keep_to_a_cap(session: Session, result: Result) -> None:
    """Has later crowds stay within a cap that this one met. A retest must press for its overlap."""
    cap = None if isinstance(result, Failed) else result.cap
    if cap and not session.history.most_at_once and not session.history.start.retest:
        session.record(Crowded(at_once=cap))


class Step(Settings):
    """One entry of a probe file. Its fields are the keys, and its docstring's first line shows."""

    name: ClassVar[str]
    shown_as: ClassVar[str | None] = None  # on a screen, where its name would mean nothing
    topic: ClassVar[str | None] = None  # completes "Tested: ..."
    op: ClassVar[str | None] = GENERATE  # that the dialect must do; None for any
    codes: ClassVar[tuple[Code, ...]] = ()
    joins_the_default: ClassVar[bool] = False  # of a plugin: `standard` runs it after its own
    is_a_follow_up: ClassVar[bool] = False  # a scan makes it by itself, where it is needed
    follows: ClassVar[str | None] = None  # a step whose results it builds on
    thins: ClassVar[bool] = False  # where the budget is short it sends less, and is left undone
    fills_its_time: ClassVar[bool] = False  # so it has no usual cost
    runs_again: ClassVar[bool] = False  # in a run that resumes one which had finished it
    tests_response_caches: ClassVar[bool] = False  # so calibration must not prime one blindly
    mixes_stream_modes: ClassVar[bool] = False

    @classmethod
    def summary(cls) -> str:
        return (cls.__doc__ or "").strip().partition("\n")[0]

    @classmethod
    def family(cls) -> str | None:
        """The family of fault that it tests, if any."""
        return None

    @classmethod
    def is_about_now(cls, table: Mapping[str, Any]) -> bool:
        """Its evidence is of no use to a later run."""
        return cls.fills_its_time

    @property
    def table(self) -> dict[str, Any]:
        return {"kind": self.name} | self.model_dump(mode="json", exclude_unset=True)

    @property
    def needs_edge(self) -> bool:
        return True

    @property
    def sends_unusual_fields(self) -> bool:
        """It sends some that an ordinary application does not, and that have crashed engines."""
        return False

    @property
    def most_tenants(self) -> int:
        """As the probe file states it, or 0."""
        return 0

    @property
    def reads(self) -> set[str]:
        """The options, of those that only some steps read, that have an effect on this one."""
        return set()

    def validate_for(self, scale: Scale) -> None:
        """Raises ValueError if the step cannot be run on an engine of this size."""

    def is_short(self, scale: Scale) -> bool:
        """It needs only short prompts, so a tight budget may leave it out."""
        return False

    @abstractmethod
    def worst_case(self, scale: Scale) -> int:
        """The most tokens that the step may use."""

    @abstractmethod
    def forecast(self, usual: Forecast) -> None:
        """Adds what the step usually sends."""

    @abstractmethod
    async def run(self, session: Session) -> None: ...


class Check(Step, Claim):
    """A trigger, and its symptoms. A subclass gives `trial` and `triggered`; the rest has defaults.

    An experiment is an instance whose fields are narrowed to one case, so those fields are all
    that it takes to judge it, to verify it and to reproduce it.
    """

    codes: ClassVar[tuple[Code, ...]] = MISSED.codes + FAILED.codes
    # Declared again, or pydantic would take a subclass's values for fields.
    trigger: ClassVar[str]
    cause: ClassVar[str | None]
    fix: ClassVar[str | None]
    by_replica: ClassVar[bool]
    usual_trials: ClassVar[int] = TRIALS
    usual_tenants: ClassVar[int] = TENANTS
    longest_short_prompt: ClassVar[int] = 512
    may_be_left_out: ClassVar[bool] = True  # if it is short, and the budget has no room for it
    uses_markers: ClassVar[bool] = True  # so it must first be known how many the model can list
    has_trials_for_each_key: ClassVar[bool] = False  # a second key doubles `default_trials`
    takes_turns: ClassVar[bool] = True  # it can be cut small, for the passes of a watch
    stops_at_a_fault: ClassVar[bool] = True  # its other experiments would only draw more of it

    tenants: Tenants | None = None
    requests: Count | None = Field(None, validation_alias=AliasChoices("requests", "trials"))
    default_trials: Count | None = None  # unlike `trials`, it gives way to --trials

    # What a check says.

    @property
    def label(self) -> str:
        return self.summary().rstrip(".").lower()

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        """The first must be rare in its controls, or the experiment is not made."""
        return MISSED, FAILED

    def further_symptoms(self, samples: Samples) -> tuple[Symptom, ...]:
        """Thinking without end is a symptom where it is common, and comes only with the trigger."""
        is_common = samples.overran >= max(stats.FEWEST_EVENTS, len(samples.evidence) / 4)
        return (OVERRAN,) if is_common else ()

    async def experiments(self, lab: Lab) -> AsyncIterator["Check"]:
        """Each is tested before the next is asked for."""
        yield self

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        """From the options and the controls. With a `Reason`, the run cannot be clean."""
        return None

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Sends one trial or, as a control, the same without its trigger."""
        raise NotImplementedError

    async def send(self, lab: Lab, need: Need) -> None:
        """Controls go alone, so that they cannot meet the fault."""
        control = need.role == "match"
        await lab.together(
            1 if control else self.tenant_count(lab),
            need.count,
            lambda job: self.trial(lab, lab.turn(), control=control),
        )

    async def seek_proof(self, session: Session, experiment: Experiment) -> None:
        """Once it is decided: tries to turn a symptom into proof."""
        await prove_a_loss(session, experiment)
        await settle_accounts(session, experiment)

    # What a check can use.

    def where(self, **changes: Any) -> Self:
        return self.model_validate(self.model_dump(exclude_unset=True) | changes)

    def one_case_at_a_time(self) -> Self:
        """Returns this check with an experiment for each case, so that each can take its turn."""
        return self

    def needs_exact_lengths(self, lab: Lab) -> bool:
        """Returns whether each canary must be counted first, even if that takes a request."""
        return True

    def tenant_count(self, lab: Lab) -> int:
        return self.tenants or lab.options.tenants or self.usual_tenants

    def trial_count(self, scale: Scale) -> int:
        usual = self.default_trials or self.usual_trials
        if self.default_trials and self.has_trials_for_each_key and scale.options.key_env[1:]:
            usual *= 2
        if not self.by_replica:
            usual = max(usual, stats.trials_to_see(1 / scale.replicas, UNREACHED))
        return self.requests or scale.options.trials_for(usual)

    async def stock_canaries(self, lab: Lab, trials: int) -> None:
        """For trials that must meet. A very long round must not spend its budget on this."""
        most = _MOST_SCREENED_SINGLY if lab.prompts.splits_words else _MOST_STOCKED
        await lab.prompts.stock(min(trials, max(self.tenant_count(lab), most)))

    async def why_controls_fail(self, lab: Lab, what: str, fails: str = "") -> WhyUntested | None:
        """Sends a few controls, to see that the API takes `what` and the model can do its part."""
        shows, role, lab.role = self.symptoms[0].shows, lab.role, "match"
        try:
            for _ in range(3 * _MOST_FIRST_CONTROLS):
                await self.send(lab, Need("match"))
                asked = [s for s in lab.seen if s.request.role in ("match", "setup")]
                asked = [s for s in asked if not s.response.filtered and not s.request.hang_up]
                # Some engines turn a feature down with a 500, which must then come twice.
                is_telling = len(asked) > 1 or any(not seen.hung_or_failed for seen in asked)
                if is_telling and not any(seen.answered for seen in asked):
                    return why_not_taken(asked[-1], what)
                controls = (seen for seen in asked if seen.request.role == "match")
                shown = stats.Tally.of(shows(s) for s in controls)
                if shown.events > _MOST_THAT_MAY_FAIL:
                    break
                # A model that lists markers has shown already that it is steady.
                usual = 1 if lab.can_list(lab.prompts.short) else _FIRST_CONTROLS
                fewest = _MOST_FIRST_CONTROLS if shown.events else usual
                if shown.total >= fewest:
                    return None
        finally:
            lab.role = role
        return fails or f"the model does not find a canary in {what}"

    # How a check is run.

    @classmethod
    def family(cls) -> str | None:
        return cls.name

    @property
    def params(self) -> dict[str, Any]:
        counts = {"requests", "default_trials"}
        return self.model_dump(mode="json", exclude_unset=True, exclude=counts)

    @property
    def needs_edge(self) -> bool:
        return False

    @property
    def most_tenants(self) -> int:
        return self.tenants or 0

    @property
    def reads(self) -> set[str]:
        stated = {"trials": self.requests, "tenants": self.tenants}
        return {option for option, own in stated.items() if not own}

    async def run(self, session: Session) -> None:
        if self.may_be_left_out and await self._is_left_out(session):
            session.skip(NO_ROOM)
            return
        if self.uses_markers and self.op == GENERATE:
            await calibrate_markers(session)
        async for narrowed in self.experiments(session):
            if not (experiment := await narrowed.admit(session)):
                continue
            await narrowed.settle(session, experiment)
            result = session.judge.results[experiment.id]
            _keep_to_a_cap(session, result)
            has_failed = isinstance(result, Failed) and self.stops_at_a_fault
            if (has_failed or session.proven) and not session.may_go_on:
                return

    async def likely_cost(self, session: Session) -> Cost:
        """On this engine, with its replicas and as far as it is known."""
        cost = await self._cost(
            Rehearsal(session.scale, session.history, session.dialect, session.accounts)
        )
        trials = self.trial_count(session.scale)
        reaching_all = likely_trials(session.run.fleet, each_replica_of(session.run.fleet, trials))
        counts_each = session.prompts.splits_words and self.needs_exact_lengths(session)
        screening = cost.requests * session.history.surcharge if counts_each else 0
        tokens = round((cost.tokens + screening) * max(1, reaching_all / trials))
        return cost._replace(tokens=most_tokens(session.run, tokens))

    async def _is_left_out(self, session: Session) -> bool:
        """Returns whether to leave the budget to later steps, since this one cannot be finished.

        A run that has nothing else spends what it has.
        """
        _, tokens, longest = await self.likely_cost(session)
        if not tokens or tokens <= session.remaining - session.set_aside:
            return False
        results = session.judge.results.values()
        has_more = session.set_aside or any(isinstance(r, Passed | Failed) for r in results)
        is_short = longest <= max(self.longest_short_prompt, 2 * session.prompts.short)
        return is_short and bool(has_more) and not session.is_retesting

    def declare(self, session: Session, *, optional: bool = False) -> Experiment:
        """An experiment that another step has made gets this one's trials on top of its own."""
        alike = (e for e in session.history.experiments.values() if e.check == self.name)
        earlier = next((each for each in alike if each.params == self.params), None)
        to_clear = 0 if optional else session.trials_to_clear
        trials = max(self.planned_trials(session), to_clear)
        if earlier and not earlier.optional:
            trials = earlier.trials + trials * (earlier.step != session.step)
        return session.declare(
            earlier,
            check=self.name,
            params=self.params,
            family=self.family(),
            label=self.label,
            trials=trials,
            each_replica=max(each_replica_of(session.run.fleet, trials), to_clear),
            optional=optional,
        )

    def planned_trials(self, lab: Lab) -> int:
        """How many must meet the trigger."""
        return self.trial_count(lab.scale)

    async def admit(self, session: Session) -> Experiment | None:
        """Declares the experiment, and decides before its first trial whether it can be made."""
        experiment = self.declare(session)
        session.begin_experiment()
        session.was_skipped = any(s.experiment == experiment.id for s in session.history.skipped)
        if not session.was_skipped and not session.run.trials_of(experiment):
            screening = session.prompts.screening(always=self.needs_exact_lengths(session))
            with session.working_on(experiment), screening:
                try:
                    why = await self.why_untestable(session)
                except Withheld as withheld:
                    why = withheld.cause
            if why:
                session.skip(_as_required(why) if session.is_retesting else why, experiment.id)
                session.was_skipped = True
        return None if session.was_skipped else experiment

    async def settle(self, session: Session, experiment: Experiment) -> None:
        await settle_one(session, experiment)
        await self.seek_proof(session, experiment)

    async def follow_up(self, session: Session, experiment: Experiment, need: Need) -> None:
        if need.role in ("trial", "match"):
            with session.prompts.screening(always=self.needs_exact_lengths(session)):
                await self.send(session, need)
        else:
            await send_shared(session, need, alone=True)

    async def rehearse(self, lab: Lab, need: Need) -> None:
        """What a repro script sends."""
        async for narrowed in self.where(requests=max(need.count, self.tenants or 1)).experiments(
            lab
        ):
            lab.begin_experiment()
            await narrowed.send(lab, need)

    async def _cost(self, lab: Rehearsal) -> Cost:
        total = Cost()
        async for narrowed in self.experiments(lab):
            lab.begin_experiment()
            begun = len(lab.sent)
            if await narrowed.why_untestable(lab):
                continue
            screened, planned = len(lab.sent), narrowed.planned_trials(lab)
            await narrowed.send(lab, Need("trial", count := min(planned, _MOST_REHEARSED)))
            trials = sum(seen.request.role in ("trial", "probe") for seen in lab.seen)
            times = max(1, planned / max(count, trials))
            for number, sent in enumerate(lab.sent[begun:], begun):
                weight, call = times if number >= screened else 1, sent.call
                answer = call.max_tokens or lab.usual_answer(call)
                answer, weight = answer * (call.op == GENERATE), weight * (call.op != MANAGE)
                total = Cost(
                    total.requests + weight,
                    total.tokens + weight * (call.tokens + call.unsure_tokens + answer),
                    max(total.longest, call.tokens),
                )
        return total

    def cost(self, scale: Scale) -> Cost:
        if (key := repr(self)) not in scale.costs:
            scale.costs[key] = wait_for(self._cost(Rehearsal(scale)))
        return scale.costs[key]

    def is_short(self, scale: Scale) -> bool:
        return self.may_be_left_out and self.cost(scale).longest <= self.longest_short_prompt

    def forecast(self, usual: Forecast) -> None:
        cost = self.cost(usual.scale)
        usual.add(cost.requests, cost.tokens)

    def worst_case(self, scale: Scale) -> int:
        """Each call may need a control or a retry, and an anomaly needs repeats."""
        requests, tokens, longest = self.cost(scale)
        requests *= self.op == GENERATE
        repeats = 2 * REPEATS * (longest + SHORT_REQUEST) if requests else 0
        return math.ceil(2 * tokens + requests * SHORT_REQUEST + repeats)
