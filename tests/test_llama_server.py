"""A real engine. `examples/llama/setup.sh .engines` installs it."""

import subprocess

import httpx
from support.engines import ROOT, codes, free_port, probe_file, program, wait_until

import canary


def test_llama_server_is_clean_and_shares_its_cache_between_keys(two_keys, monkeypatch):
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
            probe = probe_file({"kind": "overflow", "trials": 2}, {"kind": "cache-sharing"})
            run = canary.scan(url, key_env=two_keys, probe=probe)
        finally:
            server.kill()
    assert (run.verdict, run.edge) == ("clean", 472), str(run)
    assert "shared-cache" in codes(run.warnings)
