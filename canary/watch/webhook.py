"""Tells a webhook of each change of state, in a form that Slack accepts."""

import asyncio
import html

import httpx

from canary.text import printable
from canary.watch.state import Alert, State
from canary.wire.http import explain

_SECONDS = 10


def message(name: str, was: Alert, state: State, advice: str) -> dict[str, str]:
    run = f"The run is {state.evidence}" if state.evidence else ""
    text = f"canary: {name} is {state.alert.upper()} (was {was}). {state.reason} {advice} {run}"
    text = " ".join(text.split())
    # Slack reads <...> as a link or a mention.
    text = html.escape(printable(text), quote=False)
    return {"text": text, "target": name, "state": state.alert, "previous": was}


async def post(url: str, payload: dict[str, str]) -> str | None:
    """Returns what went wrong, if anything, without the URL: that is the webhook's secret."""
    try:
        async with (
            asyncio.timeout(_SECONDS),
            httpx.AsyncClient(timeout=None) as client,
            client.stream("POST", url, json=payload) as response,
        ):
            return None if response.is_success else f"HTTP {response.status_code}"
    except (httpx.HTTPError, TimeoutError) as error:
        return explain(error)
