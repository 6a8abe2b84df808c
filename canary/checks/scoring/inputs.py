"""The calls of embeddings and rerank, and the first of them in a run."""

import re
from collections.abc import Sequence

from canary.errors import Halt
from canary.judge.reasons import reason_for
from canary.model.call import Call, Part, Route
from canary.model.events import SCORE
from canary.sending.counting import insist
from canary.sending.lab import Lab
from canary.sending.session import Session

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
_TURNED_DOWN = (400, 404, 405, 422, 500, 501)
_OTHER_APIS: dict[str, dict[str, object]] = {
    "embeddings": {"input": ["Hi"]},
    "rerank": {"query": "Hi", "documents": ["Hi"]},
}


def call_of(lab: Lab, inputs: Sequence[Part], canaries: Sequence[str] = (), topic: int = 0) -> Call:
    query = [Part.of("query", TOPICS[topic][0])] * ("query" in lab.dialect.kinds)
    pieces = (piece for part in (*inputs, *query * len(inputs)) for piece in part.pieces)
    tokens = round(_SPLIT_WORDS * sum(lab.prompts.estimate(text) * times for text, times in pieces))
    canaries = tuple(dict.fromkeys(canaries))
    return Call((*query, *inputs), canaries, tokens, op=SCORE, expects="anything", is_kept=True)


async def meet_the_api(session: Session) -> None:
    async def count_locally(text: str) -> None:
        pass

    await session.prompts.start(count_locally)
    seen = await insist(session, call_of(session, [Part.of("input", RELEVANT)]), "audition")
    if not seen.answered:
        raise Halt(*reason_for(seen))


async def pointing_to_its_api(session: Session, halt: Halt) -> Halt:
    """For a chat that was turned down from the start: the model may be of another kind."""
    statuses = {seen.response.status for seen in session.history.observations.values()}
    if halt.stopped_by or not session.dialect.stores_objects or statuses - set(_TURNED_DOWN):
        return halt
    for api, body in _OTHER_APIS.items():
        named = {"model": session.model} if session.model else {}
        call = Call((), (), 8, op=SCORE, expects="anything", template={**named, **body})
        call = call.but(route=Route("POST", f"/{api}"))
        if (await session.send(call, role="setup", purpose=api)).answered:
            root = session.history.start.url.rstrip("/").removesuffix(session.dialect.route)
            version = "" if re.search(r"/v\d\w*$", root) else "/v1"
            return Halt(
                f"this model serves {api}, and no chat", f"Scan {root}{version}/{api} instead."
            )
    return halt
