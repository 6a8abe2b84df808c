import math
import random

from canary.history.events import Experiment, Manner
from canary.prompts.canaries import WORDS
from canary.sending.calibration import usable
from canary.sending.session import Role, Session, together
from canary.sending.settle import Need
from canary.steps.shared_prefix import SharedPrefix, with_common_stretch

_CACHEABLE = Manner(cacheable=True)
_HANGS_UP = Manner(cacheable=True, hang_up="prefill")


class Retry(SharedPrefix):
    """A new shared opening is cancelled in prefill and retried, while bystanders send it too."""

    kind = "retry"
    label = "a cancelled opening, retried beside bystanders"
    usual_requests = 1.25

    async def experiments(self, session: Session, trials: int) -> list[Experiment]:
        return [self.with_twins(session, trials, await usable(session, ("end",)))]

    async def send(self, session: Session, experiment: Experiment, need: Need) -> None:
        if need.role != "trial":
            await super().send(session, experiment, need)
            return
        tokens, layout = self.length(session), need.layout or experiment.layouts[0]
        tenants = max(2, self.tenant_count(session))
        for _ in range(math.ceil(need.count / tenants)):
            # A new word each time, so that the cancelled request is the one that fills the cache.
            word = random.choice(sorted(session.ruler.whole_words) or WORDS)

            async def take_part(number: int, job: int, word: str = word) -> None:
                # One key for all, since a cache may rightly be kept apart by account.
                tenant = session.tenant(number * session.evidence.start.accounts)
                prompt = await with_common_stretch(session, tokens, layout, "opening", "code", word)
                cancelled = None
                if job == 0:
                    sent = session.send(prompt, "cancelled", tenant, repeat=True, manner=_HANGS_UP)
                    cancelled = (await sent).request.id
                role = Role(follows=cancelled)
                await session.send(
                    prompt, "trial", tenant, repeat=True, manner=_CACHEABLE, role=role
                )

            await self.stock_canaries(session, tenants)
            await together(tenants, tenants, take_part)
