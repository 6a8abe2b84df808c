from canary.checks import unread_span
from canary.checks.shared import odds
from canary.config.units import LengthText
from canary.history.events import Goal, Purpose, Skipped
from canary.history.evidence import Exchange
from canary.prompts.phrases import LIST_ALL, Piece, Prompt
from canary.sending.session import Session, Tenant
from canary.steps.shared.base import SHORT_REQUEST, Scale
from canary.steps.shared.traffic import TRIALS, Traffic

_FIRST_CONTROLS = 8
_EXTRA_ROUNDS = 2


class Depth(Traffic):
    """Different canaries at the start, middle and end of one prompt."""

    kind = "depth"
    label = "canaries at three depths"
    requests_per_trial = 1 + _EXTRA_ROUNDS

    tokens: LengthText = "edge"

    def worst_case(self, scale: Scale) -> int:
        trials = self.requests or scale.options.trials_for(TRIALS)
        return super().worst_case(scale) + 4 * self.requests_per_trial * trials * SHORT_REQUEST

    async def run(self, session: Session) -> None:
        evidence, step, trials = session.evidence, session.step, self.trial_count(session)
        await self._send(session, "span-control", _FIRST_CONTROLS)
        if unread_span.tallies(evidence, step):
            await self.send(session)
        # A rare drop needs more trials, and many short controls, to stand out from chance.
        for extra_round in range(1 + _EXTRA_ROUNDS):
            if extra_round and self._in_doubt(session):
                await self.send(session)
            for _ in range(4):
                if self._in_doubt(session):
                    await self._send(session, "span-control", trials)
        recalled = unread_span.tallies(evidence, step)
        if recalled:
            session.record(Goal(step=step, label=self.label, purpose="span"))
        if forgotten := [span for span in unread_span.SPANS if span not in recalled]:
            reason = f"the {', '.join(forgotten)}: the model does not recall it of a short prompt"
            session.record(Skipped(step=step, reason=reason))

    def _in_doubt(self, session: Session) -> bool:
        tallies = unread_span.tallies(session.evidence, session.step).values()
        return not any(odds.clearly_more(*pair) for pair in tallies) and any(
            trials.events * controls.total > 3 * controls.events * trials.total
            for trials, controls in tallies
        )

    async def send(self, session: Session) -> None:
        await self._send(session, "span", self.trial_count(session))

    async def _send(self, session: Session, purpose: Purpose, count: int) -> None:
        ruler, evidence = session.ruler, session.evidence
        fixed = ruler.template + await ruler.cost(LIST_ALL)
        room = 2 * min(evidence.answer_tokens, 64)  # three sentences need more than one does
        shortest = fixed + 9 * ruler.line
        tokens = shortest if purpose == "span-control" else self.length(session)
        if tokens <= evidence.edge:
            tokens = max(shortest, min(tokens, evidence.edge - room))

        async def trial(tenant: Tenant, job: int) -> Exchange:
            canaries = tuple([await ruler.fresh() for _ in unread_span.SPANS])
            pieces: list[Piece] = []
            total = fixed
            for done, canary in enumerate(canaries):
                block, filled = ruler.block(canary, (tokens - total) // (len(canaries) - done))
                pieces += block
                total += filled
            prompt = Prompt((*pieces, (LIST_ALL, 1)), canaries, total)
            return await session.send(
                prompt, purpose, tenant, max_tokens=evidence.answer_tokens + room
            )

        await self.each_trial(session, trial, count)
