"""Real servers that speak Ollama's and Bedrock's own APIs. LiteLLM speaks Gemini's."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.engines import ROOT, codes, free_port, probe_file, program, scan_overflow
from support.servers import running

import canary


@pytest.fixture
def ollama():
    binary, port = program(str(ROOT / ".engines/ollama/bin/ollama")), free_port()
    here = str(Path.cwd())
    settings = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": here}
    modelfile = (ROOT / "examples/llama/Modelfile").read_text()
    Path("smol.gguf").symlink_to(ROOT / ".engines/smol.gguf")
    Path("Modelfile").write_text(f"{modelfile}PARAMETER num_thread 1\n")
    with running([binary, "serve"], port, **settings):
        creating = [binary, "create", "smol", "-f", "Modelfile"]
        subprocess.run(creating, env=os.environ | settings, check=True, capture_output=True)
        yield f"http://127.0.0.1:{port}/api/chat"


def test_ollama_reads_what_fits_and_cuts_the_rest_silently(ollama):
    probe = probe_file({"kind": "lengths", "tokens": [300, 700], "trials": 2, "prove": False})
    run = canary.scan(ollama, probe=probe, echo_only=True)
    assert (run.verdict, "token-count" in codes(run.findings)) == ("suspect", True), str(run)
    assert "read" in set(run.requests().query("tokens == 300").reading)


@contextmanager
def ministack(behind):
    settings = {
        "GATEWAY_PORT": str(port := free_port()),
        "BIND_HOST": "127.0.0.1",
        "DOCKER_HOST": f"unix://{Path.cwd()}/no-such-socket",
        "MINISTACK_BEDROCK_PROXY_URL": behind.url.removesuffix("/v1"),
    }
    binary = program(str(ROOT / ".engines/ministack-1.5.33/bin/ministack"))
    with running([binary], port, **settings):
        yield f"http://127.0.0.1:{port}/model/simulation/converse"


@pytest.mark.usefixtures("aws_credentials")
def test_the_incident_through_ministack(engine):
    with ministack(server := engine("stale-pages")) as url:
        leaking = scan_overflow(url, context=4096)
        server.engine = engine(pool=4608).engine
        # It makes up an answer where its engine refuses, so the prompts must fit.
        sound = [canary.scan(url, lengths=[500, 3000], stream=each) for each in (True, False)]
    assert leaking.verdict == "leak", str(leaking)
    assert [run.verdict for run in sound] == ["clean"] * 2, json.dumps(list(map(str, sound)))
