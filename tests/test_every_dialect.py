"""Each feature in each dialect that generates text, from one table."""

import json
from pathlib import Path

import pytest
from support.engines import cli, exit_of_its_script, saved_verdict
from test_dialects import messages, responses
from test_native_dialects import ARN, bedrock, gemini, ollama

import canary
from canary.client.dialects.base import installed_dialects
from canary.model.events import GENERATE

pytestmark = pytest.mark.usefixtures("no_wait_for_storing", "aws_credentials")

TURNS = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Where is it?"}]


def chat(call, text):
    return call.honest(context=0) if text is None else call.say(text)


def refusing(write):
    return lambda call, text: write(call, text, None if text else "too long")


# For each: its route, how its server answers, and a body as an application would send it.
DIALECTS = {
    "chat": ("/v1/chat/completions", chat, {"messages": TURNS}),
    "workers-ai": ("/ai/run/@cf/some/model", chat, {"messages": TURNS}),
    "completions": ("/v1/completions", chat, {"prompt": "Where is it?"}),
    "messages": ("/v1/messages", refusing(messages), {"system": "Hi.", "messages": TURNS[1:]}),
    "responses": ("/v1/responses", refusing(responses), {"instructions": "Hi.", "input": "Where?"}),
    "gemini": (
        "/v1beta/models/some-model:generateContent",
        gemini,
        {"contents": [{"role": "user", "parts": [{"text": "Where is it?"}]}]},
    ),
    "ollama": ("/api/chat", ollama, {"messages": TURNS}),
    "bedrock": (
        f"/model/{ARN}/converse",
        bedrock,
        {"messages": [{"role": "user", "content": [{"text": "Where is it?"}]}]},
    ),
}
FEATURES = {
    "own request": {"probe": "own-request", "request": "request.json", "trials": 2, "tenants": 4},
    "two keys": {"probe": "replay,cache-sharing,plain", "key_env": ["KEY_A", "KEY_B"], "trials": 2},
    "variants": {"probe": "variants", "variant": [{"salt": "a"}, {"salt": "b"}], "trials": 2},
    "unstreamed": {"probe": "plain,repeat", "stream": False, "trials": 2},
    "skipping": {"probe": "overflow,plain", "skip": "overflow", "trials": 2},
    "unusual text": {"probe": "verbatim,continued-reply,conversation", "trials": 2},
}
each_dialect = pytest.mark.parametrize("dialect", DIALECTS)


def serve(mock, dialect, leaks=lambda call: False):
    route, write, body = DIALECTS[dialect]
    Path("request.json").write_text(json.dumps(body))

    def behave(call):
        words = call.prompt.replace("\0", "").split(" is")[-1][:100]
        own = call.canary or words
        said = f"The daily menu is {call.earlier_canary if leaks(call) else own}."
        write(call, said if call.tokens <= 2048 else None)

    server = mock(behave)
    return server, server.url + route


def test_the_table_has_every_dialect():
    loaded = installed_dialects().loaded.items()
    built_in = (n for n, d in loaded if d.op == GENERATE and d.__module__.startswith("canary."))
    assert set(built_in) == set(DIALECTS)


@each_dialect
@pytest.mark.parametrize("feature", FEATURES)
def test_a_sound_server_passes(mock, two_keys, dialect, feature):
    run = canary.scan(serve(mock, dialect)[1], context=2048, **FEATURES[feature])
    assert run.verdict == "clean", str(run)
    assert "made" in {check["end"] for check in saved_verdict(run)["checks"]}


@each_dialect
def test_the_whole_plan_is_costed_with_a_request_file(mock, dialect):
    flags = ["--probe", "full", "--request", "request.json", "--context", 2048, "--dry-run"]
    assert "own-request" in cli("scan", serve(mock, dialect)[1], *flags, check=True).stdout


@each_dialect
@pytest.mark.slow
def test_a_leak_in_your_own_request_is_reproduced_and_verified(mock, dialect):
    server, faulty = serve(mock, dialect, leaks=lambda call: 1500 < call.tokens <= 2048)
    sound = serve(mock, dialect)[1]
    step = '[[step]]\nkind = "own-request"\n'
    Path("probe.toml").write_text(step)
    Path("request.json").write_text(json.dumps(DIALECTS[dialect][2]).replace("?", "? so" * 1650))
    run = canary.scan(faulty, probe="probe.toml", request="request.json", context=2048)
    assert run.verdict == "leak", str(run)
    server.calls.clear()  # the script knows only its own canaries
    assert (exit_of_its_script(run, faulty), exit_of_its_script(run, sound)) == (3, 0)
    server.calls.clear()
    assert [canary.verify(run, url).verdict for url in (faulty, sound)] == ["leak", "clean"]


@pytest.mark.parametrize("dialect", ["chat", "workers-ai", "completions", "messages", "responses"])
def test_an_unstreamed_request_says_so_and_asks_for_json(mock, dialect):
    server, url = serve(mock, dialect)
    canary.scan(url, probe="plain", stream=False, trials=2)
    assert {(c.body["stream"], c.headers["accept"]) for c in server.calls} == {
        (False, "application/json")
    }
