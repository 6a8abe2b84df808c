from canary.config.units import Count
from canary.history.events import Experiment, Skipped
from canary.sending.guards import SHORT_REQUEST
from canary.sending.lengths import explain_failures, settle_lengths
from canary.sending.search import probe
from canary.sending.session import Session
from canary.sending.settle import Need, settle
from canary.steps.base import LengthStep
from canary.steps.scale import FIRST_CONTROLS_COST, Forecast, Scale

_LONG_ANSWER = 96  # tokens beyond the usual room
_ONE_FAR_OVER_IN = 16  # the rest go just over the edge, and so count as trials of that length


class Donors(LengthStep):
    """A tenant says its canary at length, and at once another sends a prompt that does not fit."""

    kind = "donors"
    follows = "overflow"
    trials: Count = 16

    def worst_case(self, scale: Scale) -> int:
        each = scale.longest + SHORT_REQUEST + _LONG_ANSWER
        return min(self.trials, scale.options.trials or self.trials) * each + FIRST_CONTROLS_COST

    def forecast(self, usual: Forecast) -> None:
        scale = usual.scale
        trials = min(self.trials, scale.options.trials or self.trials)
        far_over = len(range(1, trials, _ONE_FAR_OVER_IN))
        usual.send(2 * trials)
        usual.probe(scale.beyond, trials - far_over)
        usual.probe(scale.over_context, far_over)

    async def probe(self, session: Session) -> None:
        survey = session.survey
        lengths = [
            tokens
            for tokens in survey.lengths
            if tokens > survey.edge
            if all(each.reading == "refused" for each in survey.at_length(tokens))
        ]
        if not lengths:
            reason = "no prompt over the edge was refused cleanly, so none was sent after a donor"
            session.record(Skipped(step=session.step, reason=reason))
            return
        trials = min(self.trials, session.options.trials or self.trials)
        label = "answers just before a prompt over the edge"
        donors = Experiment(
            step=session.step, family=self.kind, label=label, purpose="prime", optional=True
        )
        session.record(donors)
        far_over = [number % _ONE_FAR_OVER_IN == 1 for number in range(trials)]
        await _send_pairs(session, [lengths[-1 if is_far else 0] for is_far in far_over])

        async def follow_up(session: Session, experiment: Experiment, need: Need) -> None:
            """A donor may miss because of the long prompt before it, so those are sent too."""
            if not session.guard.forbids(lengths[0]):
                await _send_pairs(session, [lengths[0]] * need.count)

        await settle(session, lambda experiment: experiment.key == donors.key, follow_up)


async def _send_pairs(session: Session, lengths: list[int]) -> None:
    room = session.survey.answer_tokens + _LONG_ANSWER
    for tokens in lengths:
        if not session.may_go_on:
            return
        await session.ask(session.ruler.short, "prime", session.tenant(0), max_tokens=room)
        if (await probe(session, tokens, "quoted")).hung_or_failed:
            await explain_failures(session)
            break
    await settle_lengths(session)
