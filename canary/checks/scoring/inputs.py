"""Builds the calls of embeddings and rerank."""

from collections.abc import Sequence

from canary.checks.lab import Lab
from canary.model.call import Call, Part
from canary.model.events import SCORE

# Each is a query and its answer. Documents hold more or fewer of the answer's words, so that their
# scores lie far apart.
TOPICS = (
    (
        "Which small birds sing in the forest at dawn?",
        "Small birds such as the robin sing in the forest at dawn.",
    ),
    (
        "How do cargo ships cross a busy canal by night?",
        "Cargo ships cross a busy canal by night with two pilots aboard.",
    ),
)
RELEVANT = TOPICS[0][1]

_SPLIT_WORDS = 1.5  # tokens for each that is estimated; these models have small vocabularies


def call_of(lab: Lab, inputs: Sequence[Part], canaries: Sequence[str] = (), topic: int = 0) -> Call:
    query = [Part.of("query", TOPICS[topic][0])] * ("query" in lab.dialect.kinds)
    pieces = (piece for part in (*inputs, *query * len(inputs)) for piece in part.pieces)
    tokens = round(_SPLIT_WORDS * sum(lab.prompts.estimate(text) * times for text, times in pieces))
    canaries = tuple(dict.fromkeys(canaries))
    return Call((*query, *inputs), canaries, tokens, op=SCORE, expects="anything", is_kept=True)
