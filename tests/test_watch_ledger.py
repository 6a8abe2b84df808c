"""The watch's ledger, and its views: the status table, the status page and a period's report."""

import hashlib
import json
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import sync_playwright
from support.engines import CANARY, ROOT, cli, free_port, program, wait_until
from support.watching import configure, once, runs, status, switchable, table

from canary.watch.ledger import Entry, Ledger
from canary.watch.timeline import Span, Timeline

LEDGER = Path("watch-state/ledger.sqlite")
HOUR, DAY = 3600, 86_400
HOSTILE = "<script>window.ran=1</script>|[a](b)"


def rows(columns, where="1"):
    with closing(sqlite3.connect(LEDGER)) as connection:
        query = f"SELECT {columns} FROM entries WHERE {where} ORDER BY at"
        return connection.execute(query).fetchall()


def period(*flags, exit_code=None):
    result = cli("report", "watch-state", "--json", *flags)
    assert exit_code in (None, result.returncode), result.stdout + result.stderr
    return json.loads(result.stdout)


def incidents():
    return [(each["verdict"], each["ended_by"]) for each in period()["targets"][0]["incidents"]]


@pytest.fixture
def watched(mock):
    server = switchable(mock)
    server.target = {"url": server.url, "pool": 1024, "model": "m"}
    configure(server.target)
    assert once().alert == "clean"
    return server


def test_each_pass_has_a_row_with_its_digest_that_outlives_its_run(watched):
    configure(watched.target | {"keep_runs": 1})
    for _ in range(3):
        once()
    passes = rows("run, sha256, verdict, long_prompts", "event = 'pass'")
    [kept] = runs()
    digest = hashlib.sha256((kept / "history.jsonl").read_bytes()).hexdigest()
    assert (len(passes), passes[-1]) == (4, (kept.name, digest, "clean", 1))
    [target] = period(exit_code=0)["targets"]
    assert (target["name"], target["model"], target["passes"]) == ("glm", "m", 4)


def test_an_incident_goes_from_its_opening_to_its_all_clear(watched):
    watched.mode = "suspect"
    once()
    [incident] = period(exit_code=4)["targets"][0]["incidents"]
    assert (incident["closed"], incident["run"]) == (None, runs()[1].name)
    watched.mode = "sound"
    once()
    assert incidents() == [("suspect", "all-clear")]
    for name in ("month.html", "month.md"):
        assert cli("report", "watch.toml", "--out", name).returncode == 0
        assert "Of 1 incident, none stayed open" in Path(name).read_text()
    assert cli("report", "watch-state").stdout.startswith("CLEAN  at the end of")


def test_a_dismissal_and_a_lost_state_are_no_all_clear(watched):
    for end_it in (
        lambda: cli("watch", "watch.toml", "--dismiss", "glm", check=True),
        lambda: Path("watch-state/glm/state.json").unlink(),
    ):
        watched.mode = "suspect"
        once()
        watched.mode = "sound"
        end_it()
        once()
    assert incidents() == [("suspect", "dismissal"), ("suspect", "lost-state")]


def test_a_renamed_target_takes_its_incident_along(watched):
    watched.mode = "suspect"
    once()
    configure(watched.target | {"name": "new"})
    once()
    states = {each["name"]: each["state"] for each in period(exit_code=4)["targets"]}
    assert states == {"new": "suspect", "glm": "not watched"}


def test_a_change_of_version_has_a_row(mock):
    pages = {"/version": {"version": "1"}}
    configure({"url": switchable(mock, pages=pages).url, "pool": 1024})
    once()
    pages["/version"] = {"version": "2"}
    once()
    assert rows("detail", "event = 'change'") == [("version 1 became 2",)]


def test_a_kept_run_that_was_changed_or_removed_is_named(watched):
    watched.mode = "suspect"
    once()
    watched.mode = "sound"
    once()
    first, finding, *_ = runs()
    history = first / "history.jsonl"
    history.write_text(history.read_text().replace('"m"', '"never-scanned"'))
    shutil.rmtree(finding)
    altered = {each["run"]: each["problem"] for each in period(exit_code=5)["altered_runs"]}
    assert altered == {first.name: "changed", finding.name: "missing"}
    assert first.name in cli("report", "watch-state", "--format", "markdown").stdout


def test_a_period_with_no_passes_is_a_gap(watched):
    report = period("--since", "2020-01-01", "--until", "2020-01-31", exit_code=5)
    [target] = report["targets"]
    assert (target["passes"], target["model"], len(target["gaps"])) == (0, "m", 1)
    assert target["gaps"][0]["until"] == "2020-02-01T00:00:00+00:00"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--since", "01/02/2027"], "write a date"),
        (["--since", "2999-01-01"], "in the future"),
        (["--since", "2020-02-01", "--until", "2020-01-01"], "after --until"),
        (["--format", "junit"], "html, json, markdown"),
        (["--out", "watch-state/glm/state.json"], "overwrite"),
        (["watch-state"], "by itself"),
    ],
)
def test_a_bad_period_is_refused(arguments, said):
    Path("watch-state").mkdir()
    Ledger(Path("watch-state")).add([])
    result = cli("report", "watch-state", *arguments)
    assert (result.returncode, said in result.stderr) == (2, True)


@pytest.mark.parametrize("offset", [0, 4096])
def test_a_damaged_ledger_is_set_aside_and_the_watch_goes_on(watched, offset, caplog):
    with LEDGER.open("r+b") as file:
        file.seek(offset)
        file.write(b"damage" * 600)
    assert "is damaged" in period()["warnings"][0]
    assert once().alert == "clean"
    [aside] = Path("watch-state").glob("ledger.damaged-*")
    report = period(exit_code=0)
    assert all(aside.name in said for said in (caplog.text, status(), report["warnings"][0]))
    assert report["targets"][0]["passes"] == 2


def test_rows_wait_in_the_state_while_the_ledger_is_locked(watched, monkeypatch):
    monkeypatch.setattr("canary.watch.ledger._WAIT_FOR_A_LOCK", 0)
    with closing(sqlite3.connect(LEDGER)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert once().alert == "clean"
        assert period()["targets"][0]["passes"] == 2
    once()
    assert len(rows("run", "event = 'pass'")) == 3


@pytest.mark.slow
def test_every_run_has_one_row_after_kills(watched, start):
    configure(watched.target | {"interval": 0.05, "daily_budget": "100M"}, listen="off")
    for delay in (0, 0.07, 0.19, 0.31):
        before = len(runs())
        watch = start(*CANARY, "watch", "watch.toml")
        wait_until(lambda before=before: len(runs()) > before + 1)
        time.sleep(delay)
        watch.kill()
        watch.wait()
    once()
    assert sorted(name for (name,) in rows("run", "event = 'pass'")) == sorted(
        run.name for run in runs()
    )
    assert period()["altered_runs"] == []


@pytest.mark.parametrize(
    ("release", "passes", "incident"),
    [("format1", 1, []), ("format2", 2, ["leak"]), ("format3", 2, ["suspect"])],
)
def test_an_older_state_fills_the_ledger(release, passes, incident):
    stored = ROOT / "tests" / release / "watch"
    shutil.copytree(stored / "state/chat" if release == "format3" else stored, "watch-state/chat")
    before = period("--since", "2026-01-01")["targets"]
    assert not LEDGER.exists()
    configure({"name": "chat", "url": f"http://127.0.0.1:{free_port()}"})
    once()
    shutil.rmtree("watch-state/chat")
    for [target] in (before, period("--since", "2026-01-01")["targets"]):
        conclusive = target["passes"] - target["verdicts"].get("inconclusive", 0)
        assert conclusive == passes
        assert [e["verdict"] for e in target["incidents"] if not e["closed"]] == incident


def a_pass(at, verdict="clean", **fields):
    return Entry("t", at, "pass", "m", verdict, run="r", interval=HOUR, **fields)


def test_gaps_and_days_of_a_timeline():
    hours = [*range(-1, 30), *range(40, 72), *range(100, 120)]
    entries = [a_pass(hour * HOUR) for hour in hours]
    entries += [a_pass(hour * HOUR, "inconclusive", detail="No key.") for hour in range(30, 40)]
    entries += [
        Entry("t", 71.5 * HOUR, "alert", verdict="suspect"),
        Entry("t", 72.5 * HOUR, "alert", verdict="leak"),
        Entry("t", 73 * HOUR, "alert", verdict="inconclusive"),  # its state could not be read
        Entry("t", 95 * HOUR, "all-clear", verdict="clean"),
    ]
    timeline = Timeline("t", entries, Span(0, 6 * DAY), None)
    assert [(gap.since / HOUR, gap.until / HOUR, gap.reason) for gap in timeline.gaps] == [
        (29, 40, "No key."),
        (71, 100, "No pass was made."),
        (119, 144, "No pass was made."),
    ]
    assert [day.state for day in timeline.days] == [
        *("clean", "partial", "leak", "leak", "partial", "none")
    ]
    [incident] = timeline.incidents
    assert (incident.opened / HOUR, incident.closed / HOUR) == (71.5, 95)
    assert timeline.state == "inconclusive"
    assert Timeline("t", entries, Span(0, DAY), None).state == "clean"
    assert Timeline("t", entries, Span(80 * HOUR, 90 * HOUR), None).state == "leak"


def test_the_status_is_a_row_for_each_model_and_an_action_where_one_is_needed(mock):
    models = {"/v1/models": {"data": [{"id": name, "max_model_len": 4096} for name in "abc"]}}
    configure(
        {"url": mock(pages=models).url, "model": "*"},
        {"name": "dead", "url": mock(lambda call: call.reply(401, "")).url},
    )
    once()
    assert table() == {"dead": "INCONCLUSIVE"} | {f"glm+{name}": "CLEAN" for name in "abc"}
    said = status()
    assert len(said.splitlines()) <= 12
    assert "dead  The engine denied access" in said.partition("To do")[2]
    for row in json.loads(status("--json"))["targets"][1:]:
        assert (row["long_prompts_at"] <= row["since"], row["spent_today"] > 8000) == (True, True)


def test_the_status_says_when_the_watch_has_stopped(watched):
    configure(watched.target | {"interval": 0.01})
    assert "see that the watch is running" in " ".join(status().split())


@pytest.mark.slow
def test_the_page_and_a_report_in_a_real_browser(mock, start, monkeypatch):
    monkeypatch.setenv("CANARY_API_KEY", "sk-secret-0123456789")
    server = mock(pages={"/v1/models": {"data": [{"id": HOSTILE, "max_model_len": 4096}]}})
    address = f"127.0.0.1:{free_port()}"
    url = f"{server.url}?token=tok-0123456789abcdef"
    configure({"url": url, "model": "*", "interval": 20}, listen=address)
    start(*CANARY, "watch", "watch.toml")
    wait_until(lambda: LEDGER.exists() and list(table().values()) == ["CLEAN"])
    scraper = {"accept": "application/openmetrics-text;version=1.0.0,text/plain;q=0.5,*/*;q=0.1"}
    for path, headers in (("/", {}), ("/", scraper), ("/metrics", {"accept": "text/html"})):
        assert "canary_state{" in httpx.get(f"http://{address}{path}", headers=headers).text
    cli("report", "watch-state", "--out", "month.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        for where in (f"http://{address}/", Path("month.html").resolve().as_uri()):
            page = browser.new_page(viewport={"width": 375, "height": 800})
            page.goto(where)
            assert HOSTILE in page.inner_text("table")
            assert page.locator("script").count() == 0
            assert page.locator("table .strip i").count() == 30
            assert page.locator("table .strip .clean").count() == 1
            assert page.evaluate("document.documentElement.scrollWidth") <= 375
            assert "0123456789" not in page.content()


def test_a_test_alert_reaches_each_webhook_and_leaves_no_incident(mock, webhook, monkeypatch):
    monkeypatch.setenv("PAGERDUTY_ROUTING_KEY", "routing")
    pager, dead = (
        mock(lambda call, status=status: call.reply(status, "")) for status in (202, 404)
    )
    hooks = [webhook.url, f"{pager.url}/v2/enqueue", f"{dead.url}/secret-path"]
    configure({"url": "http://engine.test", "key_env": "NOT_SET"}, webhook=hooks)
    result = cli("watch", "watch.toml", "--test-alert")
    assert (result.returncode, result.stdout.count("accepted the test")) == (5, 2)
    assert ("HTTP 404" in result.stdout, "secret-path" in result.stdout) == (True, False)
    assert [call.body["state"] for call in webhook.calls] == ["test"]
    assert [call.body["event_action"] for call in pager.calls] == ["trigger", "resolve"]
    assert not Path("watch-state").exists()
    configure({"url": "http://engine.test"})
    assert "names no webhook" in cli("watch", "watch.toml", "--test-alert").stderr


def test_a_target_that_was_never_tested_is_a_gap(watched, mock):
    locked = mock(pages={"/v1/models": lambda call: call.reply(401, "")})
    pattern = {"name": "gateway", "url": locked.url, "model": "*"}
    configure(watched.target, pattern)
    assert cli("report", "watch.toml").returncode == 5  # the watch has not even seen it
    once()
    states = {each["name"]: each["state"] for each in period(exit_code=5)["targets"]}
    assert states == {"gateway": "inconclusive", "glm": "clean"}
    configure(watched.target)
    once()
    period(exit_code=0)


def test_a_lost_ledger_is_named_and_no_run_is_compared_with_itself(watched):
    once()
    LEDGER.write_bytes(b"")
    report = period()
    assert "were lost" in report["warnings"][0]
    assert report["runs_checked"] == 1  # of two; the state still holds the last row
    once()
    assert "were lost" in period()["warnings"][0]


def test_rows_that_are_made_again_claim_no_all_clear(watched):
    watched.mode = "suspect"
    once()
    watched.mode = "sound"
    cli("watch", "watch.toml", "--dismiss", "glm", check=True)
    once()
    LEDGER.unlink()
    assert incidents() == [("suspect", "unknown")]


def test_rows_that_are_made_again_do_not_pass_a_target_without_long_prompts(mock):
    configure({"url": mock().url, "context": 200_000, "daily_budget": "300k"})
    assert once().alert == "inconclusive"
    period(exit_code=5)
    LEDGER.unlink()
    period(exit_code=5)


def test_a_ledger_with_a_damaged_text_is_set_aside(watched):
    [(digest,)] = rows("sha256", "event = 'pass'")
    LEDGER.write_bytes(LEDGER.read_bytes().replace(digest.encode(), b"\xff" * len(digest)))
    once()
    assert len(list(Path("watch-state").glob("ledger.damaged-*"))) == 1


@pytest.mark.parametrize("edit", [{}, {"replicas": 3}])
def test_a_pass_of_long_ago_does_not_make_the_status_clean(watched, edit):
    path = Path("watch-state/glm/state.json")
    long_ago = dict.fromkeys(("last_started", "last_conclusive"), time.time() - 10 * DAY)
    path.write_text(json.dumps(json.loads(path.read_text()) | long_ago))
    configure(watched.target | edit)
    said = json.loads(status("--json"))
    assert (table(), said["state"]) == ({"glm": "UNKNOWN"}, "unknown")
    assert "see that the watch is running" in said["targets"][0]["action"]
