"""Seeds what a scan draws at random, so that a test's failure can be repeated.

Canaries, nonces and the plan of generated traffic come from `secrets.randbelow`, which this
replaces. The steps' other choices come from `random`.
"""

import random
import secrets
from functools import cache

_SEEDS = 2**61


def seed(text):
    """Makes all later draws in this process depend only on `text`.

    Each upper bound has its own generator, so one more canary does not change the plan of traffic.
    """

    @cache
    def generator_for(bound):
        return random.Random(f"{text} {bound}")

    secrets.randbelow = lambda bound: generator_for(bound).randrange(bound)
    random.seed(text)


def seed_for_another_process():
    """Returns a new seed, so that two commands of one test draw different canaries."""
    return secrets.randbelow(_SEEDS)
