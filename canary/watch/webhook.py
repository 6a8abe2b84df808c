"""Delivers a message to a webhook, in the form that its service accepts."""

import asyncio
import hashlib
import html
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import httpx

from canary.client import http
from canary.client.endpoint import basic_login
from canary.client.proxies import proxy_for
from canary.common.errors import UsageError
from canary.watch.state import Message

Service = Literal["slack", "discord", "teams", "pagerduty"]
Body = dict[str, Any]

_TIMEOUT_SECONDS = 10  # bounds the wait for a webhook's answer
_ABOUT_THE_MESSAGE = (400, 413, 422)  # any other status is about the receiver, and may pass
_LONGEST_FOR_DISCORD = 2000  # characters; its limit on a message
_LONGEST_FOR_PAGERDUTY = 1024  # characters; its limit on a summary
# PagerDuty's severity for each state that opens an incident.
_SEVERITIES = {
    "leak": "critical",
    "suspect": "critical",
    "unsafe": "error",
    "inconclusive": "warning",
    "test": "info",
}

# By host or, behind a relay, by path. Anything else is sent what Slack accepts.
_URLS: dict[Service, str] = {
    "discord": r"/api/(v\d+/)?webhooks/\d+/[\w-]+/?$|^(\w+\.)?discord(app)?\.com/(?!.*/slack/?$)",
    "teams": r"^[^/]*\.(logic\.azure|powerplatform|webhook\.office)\.com/|/triggers/manual/paths/",
    "pagerduty": r"^events(\.\w+)?\.pagerduty\.com/|/v2/enqueue/?$",
}


class Trouble(NamedTuple):
    """Why a webhook did not accept a message."""

    cause: str  # never with the URL, which is the webhook's secret
    is_about_the_message: bool = False


@dataclass(frozen=True)
class Webhook:
    """One receiver of alerts."""

    url: httpx.URL = field(repr=False)
    service: Service
    ca_cert: Path | None
    routing_key: str = field(default="", repr=False)
    name: str = "the webhook"

    @property
    def digest(self) -> str:
        """A hash that tells it from the others in the state, too short to give its URL away."""
        return hashlib.sha256(str(self.url.copy_with(userinfo=b"")).encode()).hexdigest()[:6]

    async def post(self, message: Message) -> Trouble | None:
        """Sends a message. Returns None if it was accepted, and else the trouble."""
        try:
            client = http.Client(self.ca_cert, proxy_for(self.url))
            for body in _BODIES[self.service](self, message):
                if (status := await self._send(client, body)) >= 300:
                    return Trouble(f"HTTP {status}", status in _ABOUT_THE_MESSAGE)
        except UsageError as error:
            return Trouble(str(error))
        except Exception as error:  # whatever went wrong, the message stays queued
            return Trouble(http.explain(error))
        return None

    async def _send(self, client: http.Client, body: Body) -> int:
        """Posts one body as JSON, and returns the HTTP status."""
        content = json.dumps(body).encode()
        upload = http.Upload(len(content), content)
        headers = http.USUAL_HEADERS
        if self.url.userinfo:
            headers = headers | {"authorization": f"Basic {basic_login(self.url)}"}
        async with (
            asyncio.timeout(_TIMEOUT_SECONDS),
            client.request(self.url, headers, upload) as response,
        ):
            return response.status


def service_at(url: httpx.URL) -> Service:
    """Returns the service that a webhook's URL belongs to, or "slack" for an unknown one."""
    return next((name for name, at in _URLS.items() if re.search(at, url.host + url.path)), "slack")


def _plain(message: Message) -> str:
    """Returns a message's text without the escapes that Slack needs."""
    return html.unescape(message["text"])


def _discord(webhook: Webhook, message: Message) -> list[Body]:
    """Returns Discord's body: the text with its Markdown escaped, and no mentions."""
    content = re.sub(r"[\\*_~`|\[\]<>]", r"\\\g<0>", _plain(message))
    return [{"content": content[:_LONGEST_FOR_DISCORD], "allowed_mentions": {"parse": []}}]


def _teams(webhook: Webhook, message: Message) -> list[Body]:
    """Returns the body for Teams, with the text on a card.

    A TextRun is not read as Markdown. The plain fields stay, for flows that use them.
    """
    text = {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": _plain(message)}]}
    card = {"type": "AdaptiveCard", "version": "1.4", "body": [text]}
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return [{**message, "type": "message", "attachments": [attachment]}]


def _pagerduty(webhook: Webhook, message: Message) -> list[Body]:
    """Returns PagerDuty's events: open an incident if the state is bad, and resolve the previous.

    Each bad state is an incident of its own, so that a leak pages even during a warning.
    """

    def event(action: str, state: str) -> Body:
        key = f"canary/{message['target']}/{state}"
        return {"routing_key": webhook.routing_key, "event_action": action, "dedup_key": key}

    state, was = message["state"], message["previous"]
    events = []
    if severity := _SEVERITIES.get(state):
        payload = {
            "summary": _plain(message)[:_LONGEST_FOR_PAGERDUTY],
            "source": message["target"],
            "severity": severity,
            "custom_details": message | {"text": _plain(message)},
        }
        events.append(event("trigger", state) | {"payload": payload})
    if was in _SEVERITIES and was != state:
        events.append(event("resolve", was))
    if state == "test":  # no later message would end it
        events.append(event("resolve", state))
    return events


_BODIES: dict[Service, Callable[[Webhook, Message], list[Body]]] = {
    "slack": lambda webhook, message: [dict(message)],
    "discord": _discord,
    "teams": _teams,
    "pagerduty": _pagerduty,
}
