"""Each service gets the body that it accepts, and no alert is lost on the way."""

import html
import re
import ssl
from pathlib import Path

import httpx
import pytest
import trustme
from support.engines import cli, everything_in, free_port, wait_until
from support.watching import configure, once, states_sent, switchable

from canary.watch.webhook import service_at

MARKUP = "<!channel> @everyone [a](http://x.test) _b_"


@pytest.mark.parametrize(
    ("url", "service"),
    [
        ("https://hooks.slack.com/services/T/B/x", "slack"),
        ("https://discord.com/api/webhooks/1/abc?wait=true", "discord"),
        ("https://discord.com/api/webhooks/1/abc/slack", "slack"),
        ("https://prod-1.westus.logic.azure.com:443/workflows/1/triggers/manual/paths/x", "teams"),
        ("https://corp.webhook.office.com/webhookb2/1", "teams"),
        ("https://events.eu.pagerduty.com/v2/enqueue", "pagerduty"),
        ("https://alerts.test/discord.com/", "slack"),
    ],
)
def test_the_service_is_known_by_its_url(url, service):
    assert service_at(httpx.URL(url)) == service


@pytest.fixture
def alert_to(mock, webhook):
    """Has a target with markup in its model's name turn suspect, and returns its engine."""

    def raise_alert(path="", **top):
        server = switchable(mock)
        server.mode = "suspect"
        target = {"url": server.url, "pool": 1024, "model": MARKUP}
        configure(target, **{"webhook": webhook.url + path} | top)
        once()
        return server

    return raise_alert


def test_slack(alert_to, webhook):
    alert_to()
    [call] = webhook.calls
    assert "<" not in call.body["text"]
    assert MARKUP in html.unescape(call.body["text"])


def test_discord(alert_to, webhook):
    alert_to("/api/webhooks/123/token")
    [call] = webhook.calls
    assert call.body["allowed_mentions"] == {"parse": []}
    assert r"\<!channel\> @everyone \[a\](http://x.test) \_b\_" in call.body["content"]


def test_teams(alert_to, webhook):
    alert_to(webhook_format="teams")
    [call] = webhook.calls
    [attachment] = call.body["attachments"]
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    assert (call.body["type"], attachment["content"]["type"]) == ("message", "AdaptiveCard")
    assert MARKUP in attachment["content"]["body"][0]["inlines"][0]["text"]


def test_pagerduty_is_triggered_and_resolved(alert_to, webhook, monkeypatch):
    monkeypatch.setenv("PAGERDUTY_ROUTING_KEY", "R0UTINGKEY0123456789")
    server = alert_to("/v2/enqueue")
    server.mode = "sound"
    assert once().alert == "clean"
    trigger, resolve = (call.body for call in webhook.calls)
    assert (trigger["event_action"], trigger["payload"]["severity"]) == ("trigger", "critical")
    assert len(trigger["payload"]["summary"]) <= 1024
    assert resolve == {
        "routing_key": "R0UTINGKEY0123456789",
        "event_action": "resolve",
        "dedup_key": trigger["dedup_key"],
    }
    assert "R0UTINGKEY" not in everything_in("watch-state")
    monkeypatch.delenv("PAGERDUTY_ROUTING_KEY")
    assert "PagerDuty will refuse" in cli("watch", "watch.toml", "--check").stdout


def test_a_message_that_is_refused_for_good_does_not_block_the_next(alert_to, webhook, caplog):
    webhook.behave = lambda call: call.reply(400 if call.body["state"] == "suspect" else 200, "")
    server = alert_to()
    server.mode = "leak"
    assert once().unsent == []
    assert states_sent(webhook) == ["suspect", "leak"]
    assert re.search("refused this for good: .*glm at .* is SUSPECT", caplog.text)


@pytest.mark.parametrize("refusal", [301, 400, 401, 404, 410])
def test_an_alert_outlives_a_passing_refusal_and_reaches_each_webhook_once(
    alert_to, mock, webhook, refusal, monkeypatch
):
    monkeypatch.setattr("canary.watch.delivery._TRIES_BEFORE_AN_EXIT", 1)
    pager = mock(lambda call: call.reply(refusal, ""))
    alert_to(webhook=[pager.url, webhook.url])
    pager.behave = lambda call: call.reply(200, "")
    pager.calls.clear()
    assert once().unsent == []
    assert [[call.body["state"] for call in r.calls] for r in (pager, webhook)] == [["suspect"]] * 2


def test_a_short_outage_pages_nobody_and_a_longer_one_does(mock, webhook):
    server = switchable(mock)
    configure({"url": server.url, "pool": 1024}, webhook=webhook.url)
    sound, down = server.behave, lambda call: call.reply(401, "")
    for behave, passes in ((sound, 1), (down, 2), (sound, 1)):
        server.behave = behave
        states = {once().alert for _ in range(passes)}
        assert (states, webhook.calls) == ({"clean" if behave is sound else "inconclusive"}, [])
    for behave in (down, down, down, sound):
        server.behave = behave
        once()
    assert [call.body["state"] for call in webhook.calls] == ["inconclusive", "clean"]


def test_the_page_goes_at_the_first_proof_while_the_pass_goes_on(mock, webhook):
    server = switchable(mock)
    server.mode, leaks, paged_during = "leak", server.behave, []

    def waits_for_the_page(call):
        if any(1024 < earlier.tokens < 4096 for earlier in server.calls[:-1]):
            paged_during.append(wait_until(lambda: webhook.calls, seconds=10) or True)
        leaks(call)

    server.behave = waits_for_the_page
    configure({"url": server.url, "lengths": [500, 2000]}, webhook=webhook.url)
    assert once().alert == "leak"
    first, last = webhook.calls[0].body, webhook.calls[-1].body
    assert paged_during
    assert (first["state"], first["safe_up_to"], first["faulty_answers"]) == ("leak", None, 1)
    assert last["text"].startswith(f"Block prompts over {last['safe_up_to']:,} tokens")


@pytest.mark.parametrize(
    "variables",
    [
        {"NO_PROXY": "fd00::/8"},
        {"NO_PROXY": "localhost,[::1]"},
        {"ALL_PROXY": "socks5://127.0.0.1:{closed}", "NO_PROXY": "127.0.0.0/8"},
        {"HTTPS_PROXY": "http://[nonsense"},
    ],
)
def test_a_proxy_variable_that_does_not_apply_loses_nothing(
    alert_to, webhook, monkeypatch, variables
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(closed=free_port()))
    alert_to()
    assert [call.body["state"] for call in webhook.calls] == ["suspect"]


@pytest.mark.parametrize("proxy", ["socks5://127.0.0.1:{closed}", "ftp://x", "http://x:99999"])
def test_behind_a_broken_proxy_the_alert_waits(mock, webhook, monkeypatch, proxy):
    configure({"url": switchable(mock).url, "blind_probes": 1}, webhook=webhook.url)
    monkeypatch.setenv("ALL_PROXY", proxy.format(closed=free_port()))
    result = cli("watch", "watch.toml", "--once")
    assert (result.returncode, "Traceback" in result.stderr, webhook.calls) == (5, False, [])
    monkeypatch.delenv("ALL_PROXY")
    once()
    assert [call.body["state"] for call in webhook.calls] == ["inconclusive", "clean"]


def test_a_private_ca_and_a_login_in_the_url(alert_to, mock):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(Path("ca.pem"))
    receiver = mock(lambda call: call.reply(200, ""), tls=context)
    alert_to(webhook=receiver.url.replace("//", "//user:pass@"), webhook_ca_cert="ca.pem")
    assert [call.headers["authorization"] for call in receiver.calls] == ["Basic dXNlcjpwYXNz"]
