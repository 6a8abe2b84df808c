"""The first request to an API of embeddings or rerank, and the search for one."""

import re

from canary.checks.scoring.inputs import RELEVANT, call_of
from canary.common.errors import Halt
from canary.judge.reasons import reason_for
from canary.model.call import Call, Part, Route
from canary.model.events import SCORE
from canary.scanning.sending.counting import retry_until_answered
from canary.scanning.sending.session import Session

_TURNED_DOWN = (400, 404, 405, 422, 500, 501)
_OTHER_APIS: dict[str, dict[str, object]] = {
    "embeddings": {"input": ["Hi"]},
    "rerank": {"query": "Hi", "documents": ["Hi"]},
}


async def meet_the_api(session: Session) -> None:
    async def count_locally(text: str) -> None:
        pass

    await session.prompts.start(count_locally)
    seen = await retry_until_answered(
        session, call_of(session, [Part.of("input", RELEVANT)]), "audition"
    )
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
