"""No run of eight characters of a credential reaches a file or the screen."""

import os
import string
from pathlib import Path
from tempfile import mkdtemp
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.engines import cli, everything_in, history_of, saved_verdict
from support.mock import mocking

import canary
from canary.client.attribution import Attribution
from canary.client.credentials import without_secrets
from canary.client.discovery import Discovery
from canary.client.endpoint import Endpoint
from canary.client.reply import Reply
from canary.config.options import Options
from canary.scanning.planning.models import matching
from canary.watch.config import Target

KEY = "Zq81mmx04Kd7Pw3rTy9LbV5n"

credentials = st.randoms(use_true_random=True).map(
    lambda rng: "".join(rng.choices(string.ascii_letters + string.digits + "-_", k=32))
)
PLACES = {
    "key": lambda url, secret: (url, {"key_env": "THE_KEY"}),
    "bearer": lambda url, secret: (url, {"header": f"Authorization: Bearer {secret}"}),
    "cookie": lambda url, secret: (url, {"header": f"Cookie: a=1; session={secret}; b=2"}),
    "password": lambda url, secret: (url.replace("//", f"//me:{secret}@"), {}),
    "user": lambda url, secret: (url.replace("//", f"//{secret}@"), {}),
    "query": lambda url, secret: (f"{url}/v1?key=1&key={secret}", {}),
    "key in the path": lambda url, secret: (f"{url}/{secret}/v1", {"key_env": "THE_KEY"}),
    "only in the path": lambda url, secret: (f"{url}/sk-{secret}/v1", {}),
    "body": lambda url, secret: (url, {"body": {"api_key": secret}}),
    "a token in the path": lambda url, secret: (f"{url}/gateway/{secret}/v1", {}),
    "an ordinary field": lambda url, secret: (url, {"body": {"metadata": {"tags": [secret]}}}),
}


def runs_shown(secret, text):
    return [secret[at : at + 8] for at in range(len(secret) - 7) if secret[at : at + 8] in text]


@pytest.mark.parametrize("place", PLACES)
@settings(max_examples=6)
@given(credentials, st.integers(0, 12), st.integers(20, 32), st.sampled_from([200, 400, 401]))
def test_a_credential_that_an_engine_quotes_in_part_is_hidden(place, secret, start, end, status):
    part = secret[start:end]

    def blabs(call):
        error = {"error": {"message": f"bad {part}", "code": part}}
        said = {"choices": [{"message": {"content": part}}], "model": part, "id": part}
        call.reply(status, said if status == 200 else error, x_litellm_model_id=part)

    pages = {"/v1/models": {"data": [{"id": part}]}}
    with mocking(blabs, pages) as server, patch.dict(os.environ, THE_KEY=secret):
        url, options = PLACES[place](server.url, secret)
        run = canary.scan(url, keep_text=True, out=Path(mkdtemp(dir=".")), **options)
    assert server.calls
    assert runs_shown(secret, str(run) + everything_in(run.path)) == []


def test_what_a_header_shares_with_the_url_or_the_model_stays_readable():
    options = Options(header=["Referer: https://llm.example.com/app"], model="example.com/big")
    endpoint = Endpoint("https://llm.example.com/v1", options)
    assert endpoint.shown == "https://llm.example.com/v1"
    assert endpoint.scrub("example.com/big") == "example.com/big"


def test_a_model_keeps_its_name_beside_a_header_that_shares_a_word(mock):
    name = "meta-llama/Llama-3.1-8B-Instruct"
    server = mock(pages={"/v1/models": {"data": [{"id": name, "max_model_len": 4096}]}})
    run = canary.scan(server.url, probe="quick", header="X-Title: meta-llama-eval")
    assert saved_verdict(run)["model"] == name


@pytest.mark.parametrize("header", ["baggage: team=llama", "X-Provider: llama-3-70b"])
def test_a_header_takes_no_model_out_of_a_watch(header):
    target = Target(name="t", url="http://host", daily_budget=1, model="*", header=header)
    assert matching(Endpoint(target.url, target), Discovery(["llama-3-70b", "qwen3"]), ()) == [
        "llama-3-70b",
        "qwen3",
    ]


def test_replicas_whose_names_are_hidden_stay_apart():
    options = Options(header=["X-Backends: worker-a1,worker-b1"], replica_header="x-upstream")
    attribution = Attribution(Endpoint("http://host", options), options)
    replies = [Reply(headers={"x-upstream": name}) for name in ("worker-a1", "worker-b1")]
    first, second = (attribution.of(reply).replica for reply in replies)
    assert first != second
    assert "worker" not in first + second


def test_a_short_cookie_is_hidden():
    endpoint = Endpoint("http://host", Options(header=['Cookie: id="x7f2q"; theme=1']))
    assert endpoint.scrub("no session x7f2q, 1 try") == "no session [hidden], 1 try"


def test_a_key_in_the_path_stays_out_of_the_watchs_files(mock, monkeypatch):
    monkeypatch.setenv("CANARY_API_KEY", KEY)
    target = f'name = "t"\nurl = "{mock().url}/{KEY}/v1"\ncontext = 4096\ndaily_budget = "1M"'
    Path("watch.toml").write_text(f'state = "state"\n[[target]]\n{target}\n')
    result = cli("watch", "watch.toml", "--once")
    assert result.returncode == 0
    assert runs_shown(KEY, result.stdout + result.stderr + everything_in("state")) == []


@pytest.mark.parametrize(
    "arguments",
    [
        f"scan URL --header Authorization: Bearer {KEY}",
        f"scan --header X-Key: {KEY} URL",
        f"verify run URL --header X-Key: {KEY}",
        f"preflight URL --header X-Key: {KEY}",
        f'scan URL --body {{"api_key": "{KEY}"}}',
        f"scan URL --key-env {KEY.upper()}",
        f"scan URL --api-key={KEY}",
    ],
)
def test_a_mistyped_command_does_not_show_the_key(mock, arguments):
    server = mock()
    result = cli(*arguments.replace("URL", server.url).split())
    assert (result.returncode, server.calls) == (2, [])
    assert result.stderr
    assert runs_shown(KEY.lower(), (result.stdout + result.stderr).lower()) == []


@pytest.mark.parametrize("keep_text", [False, True])
@pytest.mark.parametrize(
    "quoted", ["sk-...{end}", "{start}****{end}", "the key that ends in {end}"]
)
def test_no_end_of_a_key_is_kept(mock, monkeypatch, quoted, keep_text):
    monkeypatch.setenv("CANARY_API_KEY", KEY)
    error = {"message": f"Invalid key: {quoted.format(start=KEY[:5], end=KEY[-4:])}"}
    server = mock(lambda call: call.reply(401, {"error": error | {"code": KEY[-4:]}}))
    run = canary.scan(server.url, keep_text=keep_text)
    kept = str(run) + everything_in(run.path)
    assert ("Invalid key" in kept, KEY[-4:] in kept, KEY[:5] in kept) == (True, False, False)


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("/team-a/openai/v1", "/team-a/openai/v1"),
        ("/t/s3cr3t/v1beta/openai", "/t/[hidden]/v1beta/openai"),
        ("/correct-horse-battery/v1/", "/[hidden]/v1/"),
        ("/deployments/gpt-4o-mini/chat/completions", "/deployments/gpt-4o-mini/chat/completions"),
        ("/accounts/0a1b2c3d/ai/run/@cf/m-7b", "/accounts/[hidden]/ai/run/@cf/m-7b"),
    ],
)
def test_only_the_plain_words_of_a_path_are_shown(path, shown):
    endpoint = Endpoint(f"http://host{path}", Options(model="gpt-4o-mini"))
    assert endpoint.shown == f"http://host{shown}"


def test_a_plain_field_is_saved_and_any_other_is_asked_for_again(engine):
    body = {"reasoning_effort": "low", "seed": 7, "provider": {"only": ["x7Kq-91"]}}
    url = engine("stale-pages").url
    run = canary.scan(url, probe="quick", body=body)
    saved = history_of(run)[0]["options"]["body"]
    assert saved == body | {"provider": {"only": ["[hidden]"]}}
    with pytest.raises(canary.UsageError, match="the field 'only' in --body"):
        canary.verify(run, url)
    assert canary.verify(run, url, body=body).verdict == "leak"


@pytest.mark.parametrize(
    "unusual", ["qzxkvbnmwpr", "hunter-22", 839201938475, {KEY: 1}, {"model": KEY}, [KEY]]
)
def test_what_does_not_look_like_a_setting_is_not_saved(unusual):
    usual = {"model": "org/M-7B", "top_k": 40, "extra": {"thinkingLevel": "low", "top_p": 0.5}}
    saved = without_secrets(usual | {"user": unusual})
    assert "[hidden]" in str(saved.pop("user"))
    assert saved == usual


@pytest.mark.parametrize("body", [{"access_code": "sunflower"}, {"user": "ann"}, {"pin": 4821}])
def test_a_plain_word_is_saved_only_in_a_field_that_is_known_to_be_harmless(body):
    saved = without_secrets(body | {"reasoning_effort": "low"})
    assert saved == dict.fromkeys(body, "[hidden]") | {"reasoning_effort": "low"}
