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

_UNDERESTIMATE = 1.5  # real tokens for each estimated one; these models have small vocabularies


def call_of(lab: Lab, inputs: Sequence[Part], canaries: Sequence[str] = (), topic: int = 0) -> Call:
    """Returns a call that scores these inputs, against this topic's query if the API takes one.

    Its reply is kept in memory, so that the check can compare the scores.
    """
    query = [Part.of("query", TOPICS[topic][0])] if takes_a_query(lab) else []
    queries_read = query * len(inputs)  # the query is read again with each input
    pieces = (piece for part in (*inputs, *queries_read) for piece in part.pieces)
    estimated = sum(lab.prompts.estimate(text) * times for text, times in pieces)
    tokens = round(_UNDERESTIMATE * estimated)
    canaries = tuple(dict.fromkeys(canaries))
    return Call((*query, *inputs), canaries, tokens, op=SCORE, expects="anything", is_kept=True)


def takes_a_query(lab: Lab) -> bool:
    """Returns whether the API reranks inputs against a query, and does not embed them."""
    return "query" in lab.dialect.kinds
