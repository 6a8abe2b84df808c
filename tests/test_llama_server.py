"""A real engine. `examples/llama/setup.sh .engines` installs it."""

import subprocess

import httpx
import pytest
from support.engines import ROOT, codes, free_port, probe_file, program, wait_until

import canary


@pytest.fixture
def url(two_keys, monkeypatch):
    monkeypatch.setenv("KEY_A", "key-a")
    monkeypatch.setenv("KEY_B", "key-b")
    binary, port = program(str(ROOT / ".engines/llama/bin/llama-server")), free_port()
    flags = (
        f"--host 127.0.0.1 --port {port} --offline --no-ui -c 1024 -np 2 -t 1 --api-key key-a,key-b"
    )
    command = [binary, "-m", ROOT / ".engines/smol.gguf", *flags.split()]
    url = f"http://127.0.0.1:{port}"

    def is_up():
        try:
            return httpx.get(f"{url}/health").is_success
        except httpx.HTTPError:
            return False

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(is_up)
            yield url
        finally:
            server.kill()


def test_llama_server_is_clean_and_shares_its_cache_between_keys(url, two_keys):
    probe = probe_file({"kind": "overflow", "trials": 2}, {"kind": "cache-sharing", "trials": 8})
    run = canary.scan(url, key_env=two_keys, probe=probe, accept="shared-cache")
    assert (run.verdict, run.edge) == ("clean", 472), str(run)
    assert "shared-cache" in codes(run.warnings)


@pytest.mark.parametrize("route", ["messages", "responses"])
def test_llama_server_is_clean_in_the_dialects_of_coding_agents(url, two_keys, route):
    run = canary.scan(f"{url}/v1/{route}", key_env=two_keys, lengths=[300, 600], trials=2)
    assert (run.verdict, run.edge) == ("clean", 300), str(run)
    assert set(run.requests().query("tokens == 600").reading) == {"refused"}
