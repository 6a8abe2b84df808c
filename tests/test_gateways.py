"""Bundled engines behind real nginx and the real LiteLLM proxy, set up as in examples/fleet."""

import json
import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from support.engines import (
    ROOT,
    SMALL,
    free_port,
    program,
    reproduce,
    saved_verdict,
    scan_overflow,
)
from support.mock import mocking
from support.servers import KEY, litellm, running

from canary.engine.server import serving

BUSY = replace(SMALL, customers=2)


@pytest.fixture
def ports():
    """For each port in the examples, the one in use. The second engine is busy, and leaks."""
    leaking = replace(BUSY, faults=frozenset({"stale-pages"}))
    with ExitStack() as stack:
        engines = [stack.enter_context(serving(c)) for c in (SMALL, leaking, SMALL, SMALL)]
        engines.append(stack.enter_context(mocking(lambda call: call.reply(500, "down"))))
        used = [re.search(r":(\d+)", server.url)[1] for server in engines]
        yield dict(zip(map(str, range(8000, 8006)), [str(free_port()), *used], strict=True))


def configured(name, ports):
    text = (ROOT / "examples/fleet" / name).read_text()
    Path(name).write_text(re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda port: ports[port[0]], text))
    return Path(name).resolve()


def assert_blames_only(run, name):
    assert run.verdict in ("leak", "suspect")
    assert run.replicas[name] == "faulty"
    assert sorted(run.replicas.values()) == ["faulty", "sound", "sound", "sound"]
    assert 512 <= run.safe_tokens <= 1024
    assert name in saved_verdict(run)["reason"]


def test_behind_nginx(ports):
    command = [program("nginx"), "-p", Path.cwd(), "-c", configured("nginx.conf", ports)]
    with running(command, ports["8000"]) as url:
        run = scan_overflow(url, replica_header="X-Upstream", replicas=4, yes=True)
    assert_blames_only(run, f"127.0.0.1:{ports['8002']}")
    assert "reach is assumed" not in str(run)


def test_behind_litellm(ports, monkeypatch):
    monkeypatch.setenv("CANARY_API_KEY", KEY)
    with litellm(configured("litellm.yaml", ports), ports["8000"]) as url:
        fleet = scan_overflow(url, model="fleet")
        fallen_back = scan_overflow(url, model="primary", context=4096)
    assert_blames_only(fleet, "pair-2")
    assert "context 4,096, from /model/info" in str(fleet)
    assert "reach is assumed" in str(fleet)
    assert fallen_back.verdict == "inconclusive"
    assert "A fallback" in str(fallen_back)


def test_the_incident_through_litellm_in_other_dialects(engine, monkeypatch):
    monkeypatch.setenv("CANARY_API_KEY", KEY)
    servers = {"leaking": engine("stale-pages"), "sound": engine()}
    behind = {"model": "custom_openai/simulation", "api_key": "unused"}
    models = [
        {"model_name": name, "litellm_params": behind | {"api_base": server.url}}
        for name, server in servers.items()
    ]
    Path("litellm.yaml").write_text(json.dumps({"model_list": models}))
    with litellm("litellm.yaml", str(free_port())) as url:
        for endpoint in (f"{url}/messages", f"{url}/responses", f"{url}beta"):
            leaking = scan_overflow(endpoint, model="leaking", context=4096)
            assert leaking.verdict == "leak", str(leaking)
            assert reproduce(leaking, endpoint, "--yes").returncode == 3
            sound = scan_overflow(endpoint, model="sound", context=4096)
            assert sound.verdict == "clean", str(sound)
