from canary.plugin import Check, Lab, Observation


class StopSequence(Check):
    """One answer is ended by a stop sequence, and another tenant follows."""

    name = "stop-sequence"
    trigger = "an answer before it that a stop sequence ended"
    cause = "What a stop sequence cuts off stays in the slot's buffer."
    usual_trials, usual_tenants = 16, 1
    joins_the_default = True

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        short, stopped = lab.prompts.short, None
        if not control:
            stop = {"stop": [" is "]}
            stopped = await lab.ask(short, role="setup", expects="anything", fields=stop)
        await lab.ask(short, lab.open_layout("whole"), lab.tenant(1), after=stopped)

    def triggered(self, seen: Observation) -> bool:
        stopped = seen.after
        return stopped is not None and stopped.answered and not stopped.response.own_words
