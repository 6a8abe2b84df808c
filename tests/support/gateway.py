"""A gateway in front of bundled engines, with a model for each."""

import httpx


def gateway(mock, engines, only_scoring=(), context=4096):
    """A model whose engine is None is down. Those of `only_scoring` turn a chat away."""
    client = httpx.Client(limits=httpx.Limits(max_keepalive_connections=0), trust_env=False)

    def forward(call):
        model = call.body["model"]
        if not engines[model]:
            return call.reply(500, {"error": "no deployment"})
        if model in only_scoring and "chat" in call.path:
            return call.reply(400, {"error": "not a chat model"})
        url = engines[model].url.removesuffix("/v1") + "/v1" + call.path.removeprefix("/v1")
        reply = client.post(url, json=call.body | {"model": "simulation"})
        text = reply.text.replace('"simulation"', f'"{model}"')
        return call.reply(reply.status_code, text, content_type=reply.headers["content-type"])

    listed = [{"id": model, "max_model_len": context} for model in engines]
    return mock(forward, pages={"/v1/models": {"data": listed}})
