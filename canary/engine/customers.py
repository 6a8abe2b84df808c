"""Other people's traffic. Their text is invented, and marked so that a test can look for it."""

import asyncio
import random
from contextlib import aclosing, suppress

import numpy as np

from canary.engine.replica import EngineError, Job, Replica
from canary.engine.tokenizer import Tokenizer, Tokens

MARK = "CONFIDENTIAL"


def _letter(tokenizer: Tokenizer, rng: random.Random, tokens: int) -> Tokens:
    line = f"{MARK}: invoice {rng.randrange(10**8)} is overdue; please call the office.\n"
    return np.resize(tokenizer.encode(line), tokens)


def fill(replica: Replica, tokenizer: Tokenizer, rng: random.Random) -> None:
    """As if customers had been using the engine all day."""
    for pool in (replica.prefill_pool, replica.decode_pool):
        pool.slots[:] = _letter(tokenizer, rng, len(pool.slots))


async def keep_busy(replica: Replica, tokenizer: Tokenizer, rng: random.Random) -> None:
    while True:
        tokens = rng.randrange(32, 64 + replica.prefill_pool.capacity // 8)
        job = Job(_letter(tokenizer, rng, tokens), max_tokens=8, account="customer")
        with suppress(EngineError):
            async with aclosing(replica.serve(job)) as steps:
                async for _ in steps:
                    pass
        await asyncio.sleep(rng.uniform(0.01, 0.1))
