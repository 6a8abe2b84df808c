"""Other people's traffic."""

import asyncio
import random
from contextlib import aclosing, suppress

from canary.engine.letters import letter
from canary.engine.replica import EngineError, Job, Replica
from canary.engine.tokenizer import Tokenizer


def fill(replica: Replica, tokenizer: Tokenizer, rng: random.Random) -> None:
    """Fills both pools with customers' text, as if they had been using the engine all day."""
    for pool in (replica.prefill_pool, replica.decode_pool):
        pool.slots[:] = letter(tokenizer, rng, len(pool.slots))


async def keep_busy(replica: Replica, tokenizer: Tokenizer, rng: random.Random) -> None:
    """Sends one customer's requests for ever, each of up to about an eighth of the pool."""
    while True:
        tokens = rng.randrange(32, 64 + replica.prefill_pool.capacity // 8)
        job = Job(letter(tokenizer, rng, tokens), max_tokens=8, account="customer")
        with suppress(EngineError):
            async with aclosing(replica.serve(job)) as steps:
                async for _ in steps:
                    pass
        await asyncio.sleep(rng.uniform(0.01, 0.1))
