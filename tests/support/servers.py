"""Starts real servers, which `.ci/run` installs."""

import os
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from support.engines import ROOT, program, wait_until

KEY = "sk-test-master-0123456789"
# LiteLLM would otherwise fetch these lists as it starts.
LOCAL_LISTS = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS")
LOCAL_LISTS += ("POLICY_TEMPLATES", "BLOG_POSTS")
OFFLINE = {f"LITELLM_LOCAL_{name}": "True" for name in LOCAL_LISTS} | {"HF_HUB_OFFLINE": "1"}
# LiteLLM's finalizers set context variables, which can crash Python 3.11 during a collection.
NO_GARBAGE_COLLECTION = {"PYTHON_GC_THRESHOLD": "0,0,0"}


@contextmanager
def running(command, port, **environment):
    def assert_alive():
        assert process.poll() is None, (
            f"The gateway exited with {process.returncode}:\n{Path('gateway.log').read_text()}"
        )

    def is_listening():
        assert_alive()
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with Path("gateway.log").open("w") as log:
        process = subprocess.Popen(
            command, env=os.environ | environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        wait_until(is_listening, seconds=240)
        yield f"http://127.0.0.1:{port}/v1"
        assert_alive()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its workers too
        process.wait()


def litellm(config, port):
    command = [program(str(ROOT / ".engines/litellm-1.108.22/bin/litellm")), "--telemetry", "False"]
    command += ["--config", config, "--host", "127.0.0.1", "--port", port]
    return running(command, port, LITELLM_MASTER_KEY=KEY, **OFFLINE, **NO_GARBAGE_COLLECTION)
