"""Many models in one command."""

import json
import signal
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.engines import CANARY, cli, everything_in, free_port, probe_file, wait_until
from support.gateway import gateway
from support.watching import configure, once, table

import canary
from canary.scanning.sending.company import Share


def listing(*models, context=4096):
    return {"/v1/models": {"data": [{"id": each, "max_model_len": context} for each in models]}}


def swept(*arguments):
    result = cli("scan", *arguments, "--json", "--out", "all")
    assert result.stdout, result.stderr
    verdict = json.loads(result.stdout)
    assert result.returncode == verdict["exit_code"]
    return verdict


def by_model(verdict):
    return {run["model"]: run["verdict"] for run in verdict["runs"]}


@pytest.mark.slow
def test_one_command_names_the_faulty_model_and_scans_the_others(engine, mock):
    engines = {"org/Bad": engine("stale-pages"), "good": engine(), "down": None, "embed": engine()}
    server = gateway(mock, engines, only_scoring={"embed"})
    result = cli("scan", server.url, "--model", "*", "--probe", "overflow", "--out", "all", "--yes")
    rows = [line.split()[:3] for line in result.stdout.split("\n\n")[1].splitlines()[1:]]
    assert result.returncode == 3
    assert rows == [
        ["org/Bad", "LEAK", "overflow"],
        ["down", "INCONCLUSIVE", "overflow"],
        ["good", "CLEAN", "overflow"],
        ["embed", "CLEAN", "embeddings"],
    ]
    suites = ElementTree.parse("all/junit.xml").getroot()
    assert [suite.get("name").partition(":")[0] for suite in suites] == [row[0] for row in rows]
    assert "4 scans: 1 leak, 1 inconclusive and 2 clean." in Path("all/report.html").read_text()
    again = json.loads(cli("report", "all", "--json").stdout)
    assert by_model(again) == by_model(json.loads(Path("all/verdict.json").read_text()))


def test_the_scans_know_each_others_canaries(mock):
    def behave(call):
        others = [c.canary for c in call.server.calls if c.body["model"] == "a" and c.canary]
        if call.body["model"] == "b" and call.tokens > 2000 and others:
            return call.say(f"The daily menu is {call.canary}. Or {others[0]}.")
        return call.honest()

    verdict = swept(mock(behave, pages=listing("a", "b")).url, "--model", "*", "--probe", "quick")
    assert by_model(verdict) == {"b": "leak", "a": "clean"}
    [leak, *_] = canary.load("all/b").findings[0].leaks  # its own history is proof enough
    assert leak.owner.run == verdict["runs"][1]["run"]


def test_one_model_that_matches_is_still_under_runs(mock):
    server = mock(pages=listing("glm-5", "glm-embed", "phi"))
    verdict = swept(server.url, "--model", "glm-*", "--skip-models", "*embed", "--probe", "quick")
    assert by_model(verdict) == {"glm-5": "clean"}


def test_a_dry_run_lists_every_model_with_its_cost_and_sends_nothing(mock):
    models = [f"m{number}" for number in range(12)]
    modes = {"data": [{"model_name": "m3", "model_info": {"mode": "embedding"}}]}
    server = mock(pages=listing(*models) | {"/model/info": modes})
    arguments = ("scan", server.url, "--model", "*", "--probe", "quick", "--dry-run")
    plan = json.loads(cli(*arguments, "--json").stdout)
    assert [run["model"] for run in plan["runs"]] == models
    assert [run["model"] for run in plan["runs"] if run["probe"] == "embeddings"] == ["m3"]
    assert plan["usual"] == sum(run["usual"] for run in plan["runs"])
    said = cli(*arguments, "--price", 2).stdout
    assert all(f"\n{model} " in said for model in models)
    assert (said.count("$") > 24, server.calls) == (True, [])


@pytest.mark.parametrize("cap", [("--budget", "30k"), ("--max-cost", 0.03, "--price", 1)])
def test_a_cap_is_for_all_the_models_together(mock, cap):
    server = mock(pages=listing(*"abcd"))
    verdict = swept(server.url, "--model", "*", *cap)
    assert set(by_model(verdict).values()) == {"inconclusive"}
    assert 12_000 < sum(call.tokens for call in server.calls) <= 30_000


def test_a_scan_can_have_what_is_promised_to_no_other():
    first, second, third = Share.split(100, [20, 20, 20])
    assert first.left == 60
    first.spent = 50
    assert (first.left, second.left) == (10, 30)
    third.end()
    assert (first.left, second.left) == (30, 50)
    assert [each.left for each in Share.split(100, [300, 100])] == [75, 25]


def test_over_a_million_tokens_in_all_need_consent(mock):
    server = mock(pages=listing("a", "b"))
    result = cli("scan", server.url, "--model", "*")
    assert (result.returncode, "--yes" in result.stderr, server.calls) == (2, True, [])


def test_models_go_side_by_side_and_their_crowds_one_at_a_time(mock):
    running, most, lock = [], {"models": 0, "requests": 0}, threading.Lock()

    def behave(call):
        with lock:
            running.append(call)
            most["models"] = max(most["models"], len({each.body["model"] for each in running}))
            most["requests"] = max(most["requests"], len(running))
        time.sleep(0.1 if call.canary else 0)
        running.remove(call)
        call.honest()

    probe = probe_file({"kind": "burst", "arms": "plain", "tenants": 32, "trials": 16})
    swept(mock(behave, pages=listing(*"abc")).url, "--model", "*", "--probe", probe, "--yes")
    assert most["models"] == 3
    assert 16 < most["requests"] <= 32 + 2 * 4


def test_a_rate_limit_is_for_all_the_models_together(mock):
    times = []
    server = mock(lambda call: (times.append(time.monotonic()), call.honest()), listing(*"abc"))
    swept(server.url, "--model", "*", "--probe", "quick", "--rpm", 3000, "--yes")
    assert times[-1] - times[0] >= 0.9 * (len(times) - 1) / 50


def test_a_config_is_scanned_now_with_no_state(mock, monkeypatch):
    monkeypatch.setenv("GATEWAY_KEY", "sk-gateway-0123456789")
    many = {"url": mock(pages=listing("a", "b", "skipped")).url, "model": "*"}
    configure(
        many | {"name": "gateway", "skip_models": "skip*", "key_env": "GATEWAY_KEY"},
        {"name": "one", "url": mock(pages=listing("c")).url},
        {"name": "renamed", "url": mock(pages=listing("d")).url, "model": "gone"},
        {"name": "dead", "url": f"http://127.0.0.1:{free_port()}", "model": "*"},
        webhook_env="NOT_SET_IN_CI",
    )
    verdict = swept("watch.toml", "--probe", "quick")
    assert {(run["target"], run["model"]): run["verdict"] for run in verdict["runs"]} == {
        ("gateway", "a"): "clean",
        ("gateway", "b"): "clean",
        ("one", "c"): "clean",
        ("renamed", "gone"): "inconclusive",
        ("dead", "*"): "inconclusive",
    }
    assert not Path("watch-state").exists()
    assert "sk-gateway" not in everything_in("all")
    monkeypatch.delenv("GATEWAY_KEY")
    assert cli("scan", "watch.toml", "--target", "one", "--probe", "quick").returncode == 0
    assert "target 'gateway': the key variable" in cli("scan", "watch.toml").stderr


def test_a_target_keeps_within_its_daily_budget(mock):
    server = mock(pages=listing("a", "b"))
    configure({"url": server.url, "model": "*", "daily_budget": "30k"})
    assert swept("watch.toml")["verdict"] == "inconclusive"
    assert sum(call.tokens for call in server.calls) <= 30_000
    assert {run["probe"] for run in json.loads(Path("all/verdict.json").read_text())["runs"]} == {
        "standard"
    }


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["URL", "--model", "qwen*"], "matches 'qwen*', only m0, m1, m2"),
        (["URL", "--model", "qwen*"], "m10 and m11"),
        (["URL"], "m10 and m11"),
        (["URL", "--model", "*", "--skip-models", "m*"], "among those to skip"),
        (["URL", "--model", "*", "--probe", "brust"], "burst"),
        (["URL", "--model", "*", "--from", "run"], "one model"),
        (["URL", "--target", "glm"], "picks from a config"),
        (["URL", "--model", "m1", "--skip-models", "m2"], "goes with a pattern"),
        (["watch.toml", "--target", "gml"], "did you mean 'glm'"),
        (["watch.toml", "--model", "m1"], "--target"),
        (["nowhere.toml"], "cannot read"),
    ],
)
def test_bad_input_is_refused_before_any_prompt(mock, arguments, said):
    server = mock(pages=listing(*(f"m{number}" for number in range(12))))
    configure({"url": server.url, "model": "*"})
    result = cli("scan", *(server.url if each == "URL" else each for each in arguments))
    assert (result.returncode, server.calls) == (2, [])
    assert said in result.stderr


def test_an_interruption_leaves_a_row_for_every_model(mock, start):
    server = mock(lambda call: call.hang(), listing(*(f"m{number}" for number in range(14))))
    scan = start(
        *CANARY, "scan", server.url, "--model", "*", "--probe", "quick", "-y", "--out", "all"
    )
    wait_until(lambda: len(server.calls) >= 12)
    scan.send_signal(signal.SIGINT)
    assert scan.wait(60) == 5
    verdicts = by_model(json.loads(Path("all/verdict.json").read_text()))
    assert list(verdicts.values()) == ["inconclusive"] * 14


@pytest.mark.slow
def test_a_finding_with_its_fix_leads_with_fixed(engine, leak_run):
    still = canary.verify(leak_run, engine("stale-pages").url, yes=True)
    fix = canary.verify(leak_run, engine().url, yes=True)
    for suffix in ("md", "html", "json", "xml"):
        result = cli("report", leak_run.path, still.path, fix.path, "--out", f"pr.{suffix}")
        assert (result.returncode, result.stdout.split()[0]) == (0, "FIXED")
    assert Path("pr.md").read_text().startswith("# canary: fixed")
    assert "<h1>fixed</h1>" in Path("pr.html").read_text().partition("</h1>")[0] + "</h1>"
    assert "not tested there again" in Path("pr.md").read_text()  # the fix has another port
    assert "<failure" not in Path("pr.xml").read_text()
    verdict = json.loads(Path("pr.json").read_text())
    assert (verdict["verdict"], verdict["fixed"], verdict["findings"]) == ("clean", True, [])

    again = canary.verify(leak_run, engine("stale-pages").url, yes=True)
    assert cli("report", leak_run.path, fix.path, again.path).returncode == 3
    unrelated = canary.scan(engine().url, probe="quick")
    assert cli("report", leak_run.path, unrelated.path).returncode == 3


@pytest.mark.parametrize("cap", [{"budget": "30k"}, {"max_cost": 0.03, "price": 1}])
def test_a_targets_own_cap_is_for_all_its_models_together(mock, cap):
    server = mock(pages=listing(*"abcd"))
    configure({"url": server.url, "model": "*"} | cap)
    assert (
        json.loads(cli("scan", "watch.toml", "--dry-run", "--json").stdout)["worst_case"] <= 30_000
    )
    swept("watch.toml")
    assert 12_000 < sum(call.tokens for call in server.calls) <= 30_000


def test_a_cap_on_dollars_takes_each_targets_own_price(mock):
    cheap, dear = mock(), mock()
    configure({"url": cheap.url, "price": 1}, {"name": "dear", "url": dear.url, "price": 2})
    swept("watch.toml", "--max-cost", 0.03, "--context", 4096)
    spent = [sum(call.tokens for call in server.calls) for server in (cheap, dear)]
    assert 12_000 < spent[0] + 2 * spent[1] <= 30_000


@pytest.mark.parametrize(
    ("names", "more"),
    [(["openai/*"], {}), ([""], {}), (["x\ud800y"], {}), ([], {"has_more": True})],
    ids=["wildcard", "empty", "surrogate", "another page"],
)
def test_models_that_cannot_be_listed_are_not_tested_and_the_others_are(mock, names, more):
    server = mock(pages={"/v1/models": listing("a", *names)["/v1/models"] | more})
    verdict = swept(server.url, "--model", "*", "--probe", "quick")
    assert by_model(verdict) == {"*": "inconclusive", "a": "clean"}
    configure({"url": server.url, "model": "*"})
    once()
    assert table() == {"glm": "INCONCLUSIVE", "glm+a": "CLEAN"}
    assert cli("report", "watch.toml").returncode == 5


def test_a_wildcard_route_can_be_skipped(mock):
    server = mock(pages=listing("openai/a", "openai/*"))
    verdict = swept(server.url, "--model", "*", "--skip-models", "*[*]*", "--probe", "quick")
    assert by_model(verdict) == {"openai/a": "clean"}
