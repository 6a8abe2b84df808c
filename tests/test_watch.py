"""The scheduled scan."""

import errno
import json
import re
import signal
import subprocess
from dataclasses import replace
from datetime import date
from pathlib import Path

import httpx
import pytest
from support.engines import CANARY, ROOT, SMALL, cli, everything_in, free_port, program, wait_until
from support.watching import configure, once, runs, states_sent, status, switchable, table

import canary
from canary.engine.engine import Engine
from canary.watch import spending, store

FAULTY = replace(SMALL, faults=frozenset({"stale-pages"}))
DASHBOARD = ROOT / "examples/watch/grafana.json"
RULES = ROOT / "examples/watch/alerts.yml"


def test_finds_the_edge_once_and_then_sends_two_trials(mock):
    server = switchable(mock)
    configure({"url": server.url})
    assert once().alert == "clean"
    server.calls.clear()
    assert once().alert == "clean"
    assert len([call for call in server.calls if call.tokens > 400]) == 2


def test_suspect_does_not_escalate_and_clears_when_its_retest_passes(mock, webhook):
    server = switchable(mock)
    configure({"url": server.url, "pool": 1024}, webhook=webhook.url)
    server.mode = "suspect"
    assert [once().alert for _ in range(2)] == ["suspect", "suspect"]
    assert all("plant" not in set(canary.load(run).requests().purpose) for run in runs())
    server.mode = "sound"
    assert once().alert == "clean"
    assert [call.body["state"] for call in webhook.calls] == ["suspect", "clean"]
    assert "private" not in everything_in("watch-state") + str([c.body for c in webhook.calls])


def test_escalate_goes_on_to_proof_and_a_leak_stays_until_resumed(engine):
    server = engine("stale-pages")
    configure({"url": server.url, "escalate": True})
    assert cli("watch", "watch.toml", "--once").returncode == 3
    server.engine = Engine(SMALL)
    assert cli("watch", "watch.toml", "--once").returncode == 3
    assert server.engine.prompt_lengths == []
    assert cli("watch", "watch.toml", "--resume", "glm").returncode == 0
    assert cli("watch", "watch.toml", "--once").returncode == 0


def test_a_canary_of_an_earlier_run_is_recognised_and_its_evidence_kept(mock):
    server = switchable(mock)
    configure({"url": server.url, "pool": 1024, "keep_runs": 2})
    for _ in range(4):
        once()
    assert len(runs()) == 2
    server.mode = "leak"
    state = once()
    [leak] = canary.load(state.evidence).findings[0].leaks
    assert (state.alert, len(runs())) == ("leak", 3)
    assert leak.owner.run != leak.receiver.run


def test_the_daily_budget_holds_across_restarts_and_renews(engine, monkeypatch):
    server = engine()
    configure({"url": server.url, "daily_budget": 12_000})
    assert [once().alert for _ in range(4)][::3] == ["clean", "inconclusive"]
    assert sum(server.engine.prompt_lengths) + server.engine.generated <= 12_000
    monkeypatch.setattr(spending, "today", lambda: date(2999, 1, 1))
    assert once().alert == "clean"


def test_a_dead_target_is_never_clean_and_delays_no_other(engine, mock, start):
    configure({"name": "dead", "url": mock(lambda call: call.hang()).url}, {"url": engine().url})
    watch = start(*CANARY, "watch", "watch.toml", "--once")
    wait_until(lambda: runs() and (runs()[0] / "verdict.json").exists())
    assert "another watch" in cli("watch", "watch.toml", "--once").stderr
    watch.send_signal(signal.SIGTERM)
    assert watch.wait(30) == 5


def test_a_crash_is_settled_from_the_history(engine, start):
    server = engine("silent-refusal")
    configure({"url": server.url})
    watch = start(*CANARY, "watch", "watch.toml", "--once")
    wait_until(lambda: 1032 in server.engine.prompt_lengths)
    watch.kill()
    watch.wait()
    first = sum(server.engine.prompt_lengths) + server.engine.generated
    assert canary.load(runs()[0]).verdict == "inconclusive"
    server.engine = Engine(SMALL)
    state = once()
    second = sum(server.engine.prompt_lengths) + server.engine.generated
    assert 0 <= state.spent_today - first - second < 1000
    assert (state.alert, state.pending) == ("clean", None)


def test_a_changed_deployment_brings_the_pass_forward(engine, start):
    server = engine()
    configure({"url": server.url, "interval": 60, "preflight_interval": 1}, listen="off")
    state_file = Path("watch-state/glm/state.json")
    start(*CANARY, "watch", "watch.toml")
    wait_until(lambda: state_file.exists() and '"outcome":"clean"' in state_file.read_text())
    server.engine = Engine(replace(SMALL, pool=2048))
    wait_until(lambda: '"edge":2008' in state_file.read_text(), seconds=50)  # before the interval
    assert len(runs()) >= 2


def test_a_dead_webhook_is_retried_on_the_next_pass(mock, caplog):
    receiver = mock(lambda call: call.reply(200 if len(call.server.calls) > 3 else 503, ""))
    dead = {"url": f"http://127.0.0.1:{free_port()}", "blind_probes": 1}
    configure(dead, webhook=f"{receiver.url}/secret-path")
    assert len(once().unsent) == 1
    assert once().unsent == []
    assert "INCONCLUSIVE" in receiver.calls[-1].body["text"]
    assert "HTTP 503" in caplog.text
    assert "secret-path" not in caplog.text + everything_in("watch-state")


def test_a_full_disk_is_reported_and_nothing_is_sent(engine, webhook, monkeypatch, caplog):
    def full(path, text):
        raise OSError(errno.ENOSPC, "No space left on device")

    server = engine(pool=4096)
    configure({"url": server.url, "blind_probes": 1}, webhook=webhook.url, textfile="canary.prom")
    monkeypatch.setattr(store, "write_atomically", full)
    assert once().alert == "inconclusive"
    assert "No space left" in caplog.text
    assert (len(webhook.calls), server.engine.prompt_lengths) == (1, [])
    metrics = Path("canary.prom").read_text()
    assert re.search(r'canary_errors_total{kind="disk",target="glm"} [1-9]', metrics)


@pytest.mark.parametrize(
    ("targets", "named"),
    [
        ([{"intervall": "1h"}], "did you mean 'interval'"),
        ([{}, {"name": "GLM"}], "duplicate"),
        ([{"key_env": "UNSET_VARIABLE"}], "key_env: the key variable UNSET_VARIABLE"),
        ([{"pool": "681k"}], "daily_budget: 1,000,000 tokens is too small"),
        ([{"interval": "hourly"}], "interval"),
        ([{"name": "../up"}], "name"),
        ([{"webhook": "http://h"}], "above the first"),
    ],
)
def test_a_bad_config_is_refused_at_the_start(mock, targets, named):
    server = mock()
    configure(*({"url": server.url} | target for target in targets))
    result = cli("watch", "watch.toml")
    assert (result.returncode, server.calls) == (2, [])
    assert "watch.toml" in result.stderr
    assert named in result.stderr


def test_check_warns_of_what_would_leave_the_watch_blind(engine):
    dead = {"name": "dead", "url": f"http://127.0.0.1:{free_port()}"}
    often = {"name": "often", "url": engine().url, "interval": "1m"}
    configure({"url": engine().url, "model": "typo"}, often, dead)
    said = cli("watch", "watch.toml", "--check").stdout
    assert all(part in said for part in ("'typo'", "hours a day", "connection refused"))


def test_the_example_config_as_saved_on_windows(mock):
    text = (ROOT / "examples/watch/watch.toml").read_text()
    text = text.replace("https://llm.example.com", mock().url)
    Path("watch.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert (
        "Worst daily cost: 50,000,000 tokens ($70.00)"
        in cli("watch", "watch.toml", "--check").stdout
    )


@pytest.mark.parametrize(("stored", "said"), [("{", "cannot be read"), ('{"format": 99}', "newer")])
def test_a_state_that_cannot_be_read_is_kept_and_stops_only_its_target(mock, webhook, stored, said):
    broken, other = mock(), switchable(mock)
    configure({"url": broken.url}, {"name": "other", "url": other.url}, webhook=webhook.url)
    Path("watch-state/glm").mkdir(parents=True)
    Path("watch-state/glm/state.json").write_text(stored)
    result = cli("watch", "watch.toml", "--once")
    assert (result.returncode, broken.calls, states_sent(webhook)) == (5, [], ["inconclusive"])
    assert re.search(f"glm: INCONCLUSIVE.*{said}.*other: CLEAN", " ".join(result.stdout.split()))
    assert table() == {"glm": "INCONCLUSIVE", "other": "CLEAN"}
    assert said in " ".join(status().split())
    assert Path("watch-state/glm/state.json").read_text() == stored


def test_a_context_that_outgrows_its_budget_stops_only_its_target(mock):
    grown = mock(pages={"/v1/models": {"data": [{"id": "m", "max_model_len": 2_000_000}]}})
    configure({"url": grown.url}, {"name": "other", "url": switchable(mock).url})
    result = cli("watch", "watch.toml", "--once")
    assert result.returncode == 5
    assert re.search(
        "glm: INCONCLUSIVE.*daily_budget.*no long prompt.*other: CLEAN", result.stdout, re.S
    )


def test_prometheus_fires_the_shipped_rule_and_the_webhook_is_told_once(engine, webhook, start):
    server, metrics, web = (
        engine(replica_header="x-upstream"),
        f"127.0.0.1:{free_port()}",
        f"127.0.0.1:{free_port()}",
    )
    configure(
        {"url": server.url, "interval": 2, "escalate": True, "replica_header": "x-upstream"},
        listen=metrics,
        webhook=webhook.url,
    )
    scraping = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "canary", "static_configs": [{"targets": [metrics]}]}],
    }
    Path("prometheus.yml").write_text(json.dumps(scraping))
    start(
        program("prometheus"),
        "--config.file=prometheus.yml",
        f"--web.listen-address={web}",
        "--storage.tsdb.path=data",
    )
    watch = start(*CANARY, "watch", "watch.toml")

    def query(expression):
        try:
            return httpx.get(f"http://{web}/api/v1/query", params={"query": expression}).json()[
                "data"
            ]["result"]
        except (httpx.HTTPError, ValueError):
            return []

    wait_until(lambda: query('canary_state{state="clean"} == 1'))
    assert not query('ALERTS{alertstate="firing"}')
    server.engine, passes_before = Engine(replace(FAULTY, replica_header="x-upstream")), len(runs())
    wait_until(lambda: query('ALERTS{alertname="CanaryLeak", alertstate="firing"}'))
    assert len(runs()) <= passes_before + 1
    wait_until(lambda: webhook.calls[1:])
    assert states_sent(webhook) == ["unsafe", "leak"]
    for panel in json.loads(DASHBOARD.read_text())["panels"]:
        for target in panel["targets"]:
            expression = target["expr"].replace("$target", ".*").replace("$__range", "1h")
            wait_until(lambda expression=expression: query(expression), seconds=20)
    page = httpx.get(f"http://{metrics}/metrics").content
    subprocess.run([program("promtool"), "check", "metrics"], input=page, check=True)
    watch.send_signal(signal.SIGTERM)
    assert watch.wait(30) == 0


def test_promtool_accepts_the_rules_and_the_slow_ones_fire():
    subprocess.run([program("promtool"), "check", "rules", RULES], check=True)
    series = {
        'canary_interval_seconds{target="glm"}': "60x30",
        'canary_last_conclusive_timestamp_seconds{target="glm"}': "0x30",
        'canary_heartbeat_timestamp_seconds{target="glm"}': "0+60x10 600x19",
    }
    firing = [
        {
            "expr": 'count(ALERTS{alertstate="firing"}) or vector(0)',
            "eval_time": at,
            "exp_samples": [{"labels": "{}", "value": n}],
        }
        for at, n in (("2m", 0), ("10m", 1), ("25m", 2))
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": firing}
    Path("rules.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    subprocess.run([program("promtool"), "test", "rules", "rules.yml"], check=True)
