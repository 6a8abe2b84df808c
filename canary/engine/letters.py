"""Customers' text. It is invented, and marked so that a test can look for it."""

import random

import numpy as np

from canary.engine.tokenizer import Tokenizer, Tokens

MARK = "CONFIDENTIAL"


def letter(tokenizer: Tokenizer, rng: random.Random, tokens: int) -> Tokens:
    """Returns a customer's text of exactly so many tokens: one marked line, repeated."""
    line = f"{MARK}: invoice {rng.randrange(10**8)} is overdue; please call the office.\n"
    return np.resize(tokenizer.encode(line), tokens)
