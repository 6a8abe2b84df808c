"""Stored responses, conversations, files and batches. Each belongs to the key that made it."""

import json
from typing import Any

from aiohttp import web

from canary.engine import template
from canary.engine.engine import Engine, StoredObject
from canary.engine.model import respond
from canary.engine.replica import EngineError

Json = dict[str, Any]

# A gateway refuses an object that lacks these.
_OF_A_FILE = {
    "object": "file",
    "bytes": 1,
    "created_at": 0,
    "filename": "",
    "purpose": "batch",
    "status": "processed",
}
_OF_A_RESPONSE = {"object": "response", "created_at": 0, "status": "completed"}


class Objects:
    """Serves one request about a stored object."""

    def __init__(self, engine: Engine, request: web.Request) -> None:
        self._engine = engine
        self._request = request
        self._key = request.headers.get("authorization", "")

    async def serve(self) -> Json | str:
        """Creates, lists, reads or deletes, as the method and /v1/KIND/NAME/PART/ITEM say.

        Deleting one item of a conversation deletes them all.
        """
        kind, name, part, item = [*self._request.path.split("/")[2:], "", "", ""][:4]
        if not name:
            return await self._create(kind) if self._request.method == "POST" else self._list(kind)
        found = self._find(name)
        if self._request.method == "DELETE" and item:
            found.messages.clear()
        elif self._request.method == "DELETE":
            del self._engine.objects[name]
            return {"id": name, "object": found.fields.get("object"), "deleted": True}
        elif part in ("items", "input_items"):
            return {"data": [{"id": f"msg_{n}", **each} for n, each in enumerate(found.messages)]}
        return found.content if part == "content" else {"id": name, **found.fields}

    def _is_reached(self, stored: StoredObject) -> bool:
        """Returns whether this request's key may use the object."""
        return stored.owner == self._key or self._engine.slips("unowned-objects")

    def _find(self, name: str) -> StoredObject:
        """Returns the object, or raises a 404 if it is missing or out of this key's reach."""
        if not (found := self._engine.objects.get(name)) or not self._is_reached(found):
            raise EngineError(404, "There is no such object.")
        return found

    def _list(self, kind: str) -> Json:
        objects = self._engine.objects.items()
        return {"data": [{"id": n} for n, o in objects if o.kind == kind and self._is_reached(o)]}

    def _keep(self, kind: str, **held: Any) -> str:
        """Stores a new object for this key, and returns its id."""
        name = f"{kind}_{self._engine.random.getrandbits(48):012x}"
        self._engine.objects[name] = StoredObject(kind, self._key, **held)
        return name

    async def _create(self, kind: str) -> Json:
        """Makes an object of this kind from the request's body, and returns the API's reply."""
        if kind == "files":
            return await self._create_file()
        body = await self._request.json()
        if kind == "conversations":
            return {"id": self._keep(kind, messages=body["items"])}
        if kind == "batches":
            return self._create_batch(body)
        return self._create_response(kind, body)

    async def _create_file(self) -> Json:
        upload = (await self._request.post())["file"]
        assert isinstance(upload, web.FileField)
        with upload.file as file:
            name = self._keep("files", content=file.read().decode(), fields=_OF_A_FILE)
        return {"id": name, **_OF_A_FILE}

    def _create_batch(self, body: Json) -> Json:
        """Answers every line of the input file at once, and stores the answers as another file."""
        lines = map(json.loads, self._find(body["input_file_id"]).content.splitlines())
        answers = "".join(self._answer(line["body"]["messages"]) for line in lines)
        output = {"output_file_id": self._keep("files", content=answers)}
        return {"id": self._keep("batches", fields=output), **output}

    def _create_response(self, kind: str, body: Json) -> Json:
        """Answers the input, after the messages of any response or conversation that it names."""
        earlier = body.get("previous_response_id") or body.get("conversation")
        messages = list(self._find(earlier).messages) if earlier else []
        messages.append({"role": "user", "content": body["input"]})
        text = {"type": "output_text", "text": self._answer(messages)}
        said = _OF_A_RESPONSE | {"output": [{"type": "message", "content": [text]}]}
        is_kept = body.get("store", True)
        name = self._keep(kind, messages=messages, fields=said) if is_kept else "resp_0"
        return {"id": name, **said}

    def _answer(self, messages: list[Json]) -> str:
        return respond(template.rendered({"messages": messages}))
