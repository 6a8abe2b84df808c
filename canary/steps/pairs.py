import asyncio
import secrets
from typing import cast, get_args

from canary.history.events import Carrier, Experiment, Manner, Purpose, Skipped
from canary.prompts.conversation import CARRIER_NAMES
from canary.sending.calibration import STORING_SECONDS, why_unanswered
from canary.sending.guards import IMAGE_ALLOWANCE, SHORT_REQUEST, TOOL_ALLOWANCE
from canary.sending.session import Proof, Role, Session
from canary.sending.settle import Need
from canary.steps.pattern import Pattern
from canary.steps.scale import Forecast, Scale

_AUDITIONS = 6  # requests in which the model may show that it reads a carrier
_FIRST_CONTROLS = 16
_PAIRS_AFTER_A_FINDING, _PAIRS_FOR_PROOF = 2, 16


class Pairs(Pattern):
    """Two requests that differ in one part alone: each must be answered from its own."""

    kind = "pairs"
    label = "two requests that differ only in"
    usual_trials = 8

    carriers: tuple[Carrier, ...] = get_args(Carrier)

    def worst_case(self, scale: Scale) -> int:
        extra = {"image": IMAGE_ALLOWANCE, "tool": TOOL_ALLOWANCE, "tool-result": TOOL_ALLOWANCE}
        requests = 2 * self.planned_trials(scale.options) + _FIRST_CONTROLS
        return requests * sum(SHORT_REQUEST + extra.get(carrier, 0) for carrier in self.carriers)

    def forecast(self, usual: Forecast) -> None:
        usual.send(2 * self.planned_trials(usual.scale.options) * len(self.carriers))

    async def test(self, session: Session, trials: int) -> None:
        untried = list(dict.fromkeys(self.carriers))
        try:
            while untried:
                await self._test_carrier(session, untried.pop(0), trials)
        except Proof:
            for carrier in untried:
                reason = f"{CARRIER_NAMES[carrier]} was not tried, since the leak was proven"
                session.record(Skipped(step=session.step, reason=reason))
            raise

    async def _test_carrier(self, session: Session, carrier: Carrier, trials: int) -> None:
        if reason := await _why_refused(session, carrier):
            session.record(Skipped(step=session.step, reason=reason))
        elif not session.may_go_on:
            reason = f"{CARRIER_NAMES[carrier]} got only a few pairs, after the first finding"
            await _glance(session, carrier, _PAIRS_AFTER_A_FINDING, reason)
        elif await _is_read(session, carrier):
            label = f"{self.label} {CARRIER_NAMES[carrier]}"
            planned = self.experiment(session, trials, layouts=("whole",))
            changes = {"arm": carrier, "controls": "match", "label": label}
            session.record(planned.model_copy(update=changes))
            await self.settle(session)
            await _seek_proof(session, carrier, "trial")
        else:
            reason = f"the model does not find a canary in {CARRIER_NAMES[carrier]}"
            await _glance(session, carrier, trials, reason)

    async def send(self, session: Session, experiment: Experiment, need: Need) -> None:
        carrier = cast(Carrier, experiment.arm)
        for _ in range(need.count):
            await _pair(session, carrier, "trial" if need.role == "trial" else None)


async def _why_refused(session: Session, carrier: Carrier) -> str | None:
    name, dialect = CARRIER_NAMES[carrier], session.wire.endpoint.dialect
    if carrier not in dialect.carriers:
        return f"the {dialect.name} API has no place for {name}"
    cause = why_unanswered(session, await _pair(session, carrier, None))
    return cause and f"the API does not take {name} ({cause})"


async def _is_read(session: Session, carrier: Carrier) -> bool:
    firsts = session.survey.of_step(session.step, "match", carrier)
    while not any(first.reading == "read" for first in firsts):
        if len(firsts) >= _AUDITIONS:
            return False
        await _pair(session, carrier, None)
    return True


async def _glance(session: Session, carrier: Carrier, pairs: int, reason: str) -> None:
    """These pairs cannot pass the carrier, but a replay can show by its id or its header."""
    session.record(Skipped(step=session.step, reason=reason))
    for _ in range(pairs):
        await _pair(session, carrier, "warm")
    await _seek_proof(session, carrier, "warm")


async def _seek_proof(session: Session, carrier: Carrier, purpose: Purpose) -> None:
    """A replayed response is proof once the model happens to put its canary into one."""
    for _ in range(_PAIRS_FOR_PROOF):
        if session.proven or not any(a.request.arm == carrier for a in session.judge.suspects):
            return
        await _pair(session, carrier, purpose)


async def _pair(session: Session, carrier: Carrier, second: Purpose | None) -> int:
    """Returns the id of the first request, which is a control: no cache has seen its text."""
    ticket = secrets.randbelow(10**8)
    number = len(session.survey.of_step(session.step, second or "match", carrier))
    manner = Manner(stream=number % 2 == 1, cacheable=True)
    prompt = await session.ruler.carried_prompt(carrier, ticket)
    first = await session.send(
        prompt, "match", session.tenant(0), manner=manner, role=Role(carrier)
    )
    if second:
        await asyncio.sleep(STORING_SECONDS)
        prompt = await session.ruler.carried_prompt(carrier, ticket)
        # Many tenants may share one key, so a cache that is kept for each key is tried too.
        tenant = session.tenant(0) if number // 2 % 2 else session.prober()
        role = Role(carrier, follows=first.request.id)
        await session.send(prompt, second, tenant, repeat=True, manner=manner, role=role)
    return first.request.id
