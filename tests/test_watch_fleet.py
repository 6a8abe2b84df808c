"""The watch over a fleet: defaults, many models, --status, and the operator's guide."""

import csv
import json
import os
import re
import resource
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from support.engines import CANARY, ROOT, SMALL, cli, wait_until
from support.gateway import gateway
from support.watching import configure, once, runs, states_sent, status, switchable, table

import canary
from canary.engine.engine import Engine
from canary.watch.config import load_config

FLEET = replace(SMALL, pool=4608, replicas=3, other_pool=4608, replica_header="x-upstream")
LEAKING_FLEET = replace(FLEET, pool=1024, faults=frozenset({"stale-pages"}))


def listing(*models):
    return {"data": [{"id": model, "max_model_len": 4096} for model in models]}


def test_a_target_takes_what_it_lacks_from_the_defaults():
    defaults = {"url": "http://engine.test", "interval": "5m", "key-env": []}
    configure({}, {"name": "other", "interval": "1m"}, defaults=defaults)
    targets = load_config(Path("watch.toml")).targets
    assert [(t.url, t.interval) for t in targets] == [(defaults["url"], 300), (defaults["url"], 60)]


@pytest.mark.parametrize(
    ("defaults", "said"),
    [
        ({"intervall": "1h"}, r"\[defaults\]: unknown key 'intervall'; did you mean 'interval'"),
        ({"interval": "hourly"}, r"\[defaults\]: interval"),
        ({"name": "all"}, "name belongs under"),
        ({"webhook": "http://h.test"}, "webhook belongs above"),
        ({"api_key": "sk-1"}, "never goes in a file"),
    ],
)
def test_a_slip_in_the_defaults_is_reported_there(defaults, said):
    configure({"url": "http://engine.test"}, defaults=defaults)
    with pytest.raises(canary.UsageError, match=said):
        load_config(Path("watch.toml"))


@pytest.mark.slow
def test_one_target_watches_each_model_that_is_listed(mock):
    pages = {"/v1/models": listing("good", "org/Bad", "embed-1")}
    server = mock(pages=pages)
    server.behave = lambda call: (
        call.say("A letter.")
        if call.body["model"] == "org/Bad" and call.tokens > 400
        else call.honest()
    )
    configure({"url": server.url, "model": "*", "skip_models": "embed*"})
    assert cli("watch", "watch.toml", "--once").returncode == 4
    assert {call.body["model"] for call in server.calls} == {"good", "org/Bad"}

    pages["/v1/models"] = listing("new")
    server.calls.clear()
    assert cli("watch", "watch.toml", "--once").returncode == 4
    assert {call.body["model"] for call in server.calls} == {"new"}
    assert list(table().items()) == [("glm+org-bad-07c13b", "SUSPECT"), ("glm+new", "CLEAN")]
    assert cli("watch", "watch.toml", "--resume", "glm", "--once").returncode == 0

    del pages["/v1/models"]
    assert cli("watch", "watch.toml", "--once").returncode == 5
    assert table()["glm"] == "INCONCLUSIVE"
    assert "Its models could not be listed" in status()


def test_the_models_of_a_target_share_its_daily_budget(mock):
    server = mock(pages={"/v1/models": listing(*"abcdef")})
    configure({"url": server.url, "model": "*", "daily_budget": 40_000})
    assert cli("watch", "watch.toml", "--once").returncode == 5
    assert 20_000 < sum(call.tokens for call in server.calls) <= 40_000


def test_the_spending_of_each_model_adds_up(mock):
    server = mock(pages={"/v1/models": listing("a", "b")})
    configure({"url": server.url, "model": "*"}, textfile="canary.prom")
    once()
    metrics = Path("canary.prom").read_text()
    spent, shares = (
        list(map(float, re.findall(rf"^canary_daily_{name}_tokens.*glm\+.* (\S+)", metrics, re.M)))
        for name in ("spent", "budget")
    )
    sent = sum(call.tokens for call in server.calls)
    assert (len(spent), sum(shares)) == (2, pytest.approx(1e6, abs=2))
    assert sent <= sum(spent) < 1.2 * sent


def test_a_model_of_embeddings_is_watched_with_its_own_probe(engine, mock):
    server = gateway(mock, {"chat": engine(), "embed": engine()}, only_scoring={"embed"})
    configure({"url": server.url, "model": "*"})
    assert cli("watch", "watch.toml", "--once").returncode == 0
    assert "embed: the probe for embeddings in" in cli("watch", "watch.toml", "--check").stdout


@pytest.mark.slow
def test_a_finding_stays_when_the_target_is_given_a_pattern(mock):
    server = switchable(mock, pages={"/v1/models": listing("a")})
    server.mode = "leak"
    configure({"url": server.url, "pool": 1024})
    assert once().alert == "leak"
    configure({"url": server.url, "pool": 1024, "model": "*"})
    server.mode, sent = "sound", len(server.calls)
    assert (once().alert, len(server.calls), table()) == ("leak", sent, {"glm+a": "LEAK"})
    assert cli("watch", "watch.toml", "--resume", "glm", "--once").returncode == 0
    assert table() == {"glm+a": "CLEAN"}


@pytest.mark.slow
def test_a_running_watch_takes_up_a_new_model_and_answers_status(mock, start):
    pages = {"/v1/models": listing("a")}
    configure({"url": mock(pages=pages).url, "model": "*", "interval": 2}, listen="off")
    start(*CANARY, "watch", "watch.toml")
    wait_until(lambda: table().get("glm+a") == "CLEAN")
    pages["/v1/models"] = listing("a", "b")
    wait_until(lambda: table().get("glm+b") == "CLEAN")


@pytest.mark.slow
def test_the_alert_the_status_and_the_metrics_say_which_and_since_when(
    engine, webhook, monkeypatch
):
    monkeypatch.setenv("FLEET_KEY", "sk-fleet-0123456789")
    server = engine(base=FLEET)
    target = {"url": server.url, "replica_header": "x-upstream", "key_env": "FLEET_KEY"}
    configure(target | {"keep_runs": 1}, webhook=webhook.url, textfile="canary.prom")
    assert once().alert == "clean"
    server.engine = Engine(replace(LEAKING_FLEET, replicas=4))
    state = once()
    clean_run, bad_run = Path(state.last_clean.run), Path(state.first_bad.run)
    assert {clean_run.name, bad_run.name} <= {run.name for run in runs()}

    alert = webhook.calls[-1].body
    assert (alert["model"], alert["faulty_replicas"]) == ("simulation", ["pair-1"])
    assert alert["sound_replicas"] == ["pair-2", "pair-3", "pair-4"]
    assert (alert["safe_up_to"], alert["faulty_at"][1]) == (state.safe_tokens, 4056)
    assert (alert["last_clean_run"], alert["first_bad_run"]) == (clean_run.name, bad_run.name)
    [shown] = json.loads(status("--json"))["targets"]
    assert all(shown[name] == alert[name] for name in alert.keys() - {"text", "previous"})
    assert alert["who_was_affected"].startswith("canary audit LOG... --run ")
    assert 512 <= state.safe_tokens <= 1024
    monkeypatch.delenv("FLEET_KEY")
    for said in (alert["text"], status()):
        facts = (clean_run.name, bad_run.name, "replica pair-4 appeared", "4,056 tokens")
        assert all(fact in said for fact in (*facts, f"{state.safe_tokens:,} tokens"))
    metrics = Path("canary.prom").read_text()
    assert 'canary_replica{replica="pair-1",status="faulty",target="glm"} 1' in metrics
    assert f'canary_safe_tokens{{target="glm"}} {state.safe_tokens}' in metrics


@pytest.mark.slow
def test_the_first_bad_run_stays_until_the_alert_clears(mock):
    server = switchable(mock)
    configure({"url": server.url, "pool": 1024, "keep_runs": 1})
    last_clean = once().last_clean
    server.mode = "suspect"
    first_bad = once().first_bad
    once()
    state = once()
    assert (state.alert, state.last_clean, state.first_bad) == ("suspect", last_clean, first_bad)
    assert Path(last_clean.run).exists()
    server.mode = "sound"
    assert once().first_bad is None


def test_an_unsafe_preflight_alerts_once_and_so_does_its_end(engine, webhook):
    server = engine()
    configure({"url": server.url}, webhook=webhook.url)
    once()
    assert once().alert == "clean"
    assert "3,072 tokens short" in status()
    server.engine = Engine(replace(SMALL, pool=4608))
    once()
    assert [call.body["state"] for call in webhook.calls] == ["unsafe", "ok"]


@pytest.mark.slow
def test_500_targets_fit_in_1024_open_files(mock):
    server = mock(lambda call: call.reply(401, ""))
    configure(*({"name": f"t{n}"} for n in range(500)), defaults={"url": server.url, "pool": 1024})

    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

    result = cli("watch", "watch.toml", "--once", preexec_fn=limit_files)
    assert result.stdout.count("The engine denied access") == 500


@pytest.mark.slow
def test_the_operators_guide_from_the_page_to_the_all_clear(engine, webhook):
    guide = (ROOT / "docs/operator.md").read_text()
    server = engine(base=replace(FLEET, replicas=4))
    leaking = replace(LEAKING_FLEET, replicas=4)
    config = re.search(r"```toml\n(.*?)```", guide, re.DOTALL)[1]
    Path("watch.toml").write_text(re.sub(r'https://[^"]+', server.url, config))
    environment = os.environ | {"URL": server.url, "CANARY_WEBHOOK": webhook.url}
    environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    blocks = iter(re.findall(r"```sh\n(.*?)```", guide, re.DOTALL))

    def follow_the_next_block(*exit_codes):
        for line in next(blocks).splitlines():
            command = ["bash", "-c", line]
            result = subprocess.run(command, env=environment, capture_output=True, text=True)
            assert result.returncode in (exit_codes or [0]), line + result.stdout + result.stderr
        return result.stdout

    assert "glm: CLEAN" in follow_the_next_block()
    server.engine = Engine(leaking)
    assert cli("watch", "watch.toml", "--once", env=environment).returncode in (3, 4)
    page = webhook.calls[-1].body
    assert page["text"].startswith("Take pair-1 out of rotation, or block prompts over ")
    assert page["sound_replicas"] == ["pair-2", "pair-3", "pair-4"]

    said = follow_the_next_block()
    environment["RUN"] = re.search(r"evidence:\s+(\S+)", said)[1]
    assert page["action"] in " ".join(said.split())
    assert page["evidence"] == environment["RUN"]

    server.engine = Engine(replace(leaking, context=page["safe_up_to"]))
    assert "CLEAN" in follow_the_next_block()

    rows = (
        f"{time.time() - 60 * n:.0f},r{n},c{n},200,{500 if n < 4 else 4056},pair-{n % 4 + 1}\n"
        for n in range(12)
    )
    Path("gateway.csv").write_text("time,id,user,status,prompt_tokens,replica\n" + "".join(rows))
    follow_the_next_block(3, 4)
    affected = csv.DictReader(Path("audit/affected.csv").read_text().splitlines())
    assert sorted(row["request_id"] for row in affected) == ["r4", "r8"]

    server.engine = Engine(replace(leaking, repairs=frozenset({"drop-rejected"})))
    assert "glm: CLEAN" in follow_the_next_block()
    all_clear = webhook.calls[-1].body["text"]
    assert all_clear.startswith("All clear.")
    assert "on all 4 replicas" in all_clear
    assert states_sent(webhook)[-2:] == [page["state"], "clean"]
    assert next(blocks, None) is None
