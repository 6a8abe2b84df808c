"""Many models: models.py sweep|ledger

`sweep` puts twelve bundled engines, one of them faulty, behind real LiteLLM. It times one command
against the same scans made one after another. `ledger` fills a watch's state with a year of hourly
passes for 100 models, and times its status page and a month's report.
"""

import hashlib
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, chdir, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import httpx
import psutil

from canary.watch.ledger import Entry, Ledger

ROOT = Path(__file__).parents[1].resolve()
CANARY = Path(sys.executable).with_name("canary")
LITELLM = ROOT / ".engines/litellm-1.108.22/bin/litellm"  # examples/fleet/setup.sh installs it
HOUR, DAY = 3600, 86_400
KEPT_RUNS, HISTORY_BYTES = 48, 100_000  # of each model; a pass of `quick` with its short checks


@contextmanager
def running(*command, **settings):
    with subprocess.Popen([*map(str, command)], text=True, **settings) as process:
        try:
            yield process
        finally:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(url):
    while True:
        with suppress(httpx.TransportError):
            return httpx.get(url)
        time.sleep(0.5)


def timed(*arguments):
    """Returns a command's output, its seconds, and its peak memory in MB."""
    began = time.perf_counter()
    with running(CANARY, *arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read()
        *_, usage = os.wait4(process.pid, 0)
    return output, time.perf_counter() - began, usage.ru_maxrss / 1000


@contextmanager
def twelve_models():
    with ExitStack() as stack:
        models = []
        for number in range(1, 13):
            size = ["--pool", 4608, "--context", 4096, "--port", 0]
            fault = ["--fault", "prefix-collision"] if number == 7 else []
            engine = running(CANARY, "engine", *size, *fault, stdout=subprocess.PIPE)
            url = re.search(r"http\S+", stack.enter_context(engine).stdout.readline())[0]
            route = {"model": "openai/simulation", "api_base": url, "api_key": "unused"}
            about = {"max_input_tokens": 4096}
            models.append(
                {"model_name": f"model-{number}", "litellm_params": route, "model_info": about}
            )
        config = {"model_list": models, "router_settings": {"num_retries": 0}}
        Path("litellm.yaml").write_text(json.dumps(config))
        port, key = free_port(), "sk-benchmark-0123456789"
        os.environ |= {"LITELLM_MASTER_KEY": key, "CANARY_API_KEY": key}
        os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "PYTHON_GC_THRESHOLD": "0,0,0"}
        flags = ["--config", "litellm.yaml", "--host", "127.0.0.1", "--port", port]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        stack.enter_context(running(LITELLM, *flags, "--telemetry", "False", **quiet))
        wait_for(f"http://127.0.0.1:{port}/health/liveliness")
        yield f"http://127.0.0.1:{port}/v1", [each["model_name"] for each in models]


def sweep(*options):
    """Further arguments are options for every scan."""
    with twelve_models() as (url, models):
        table, together, memory = timed("scan", url, "--model", "*", "--yes", *options)
        print(f"{table}\nSide by side: {together:.0f} s, {memory:.0f} MB", flush=True)
        apart = 0
        for model in models:
            screen, seconds, _ = timed("scan", url, "--model", model, "--yes", *options)
            print(f"{model}: {screen.split()[0]} in {seconds:.0f} s", flush=True)
            apart += seconds
    print(f"One after another: {apart:.0f} s. Side by side takes {together / apart:.2f} of that.")


def a_year_of(name, now, rng):
    """Yields a model's rows, with a few outages and incidents, and keeps its latest runs."""
    blind_for = 0
    for hours_ago in range(365 * 24, -1, -1):
        at = now - hours_ago * HOUR
        run = f"{datetime.fromtimestamp(at, UTC):%Y%m%d-%H%M%S}-{rng.randbytes(3).hex()}"
        history = rng.randbytes(HISTORY_BYTES if hours_ago < KEPT_RUNS else 8)
        if hours_ago < KEPT_RUNS:
            (folder := Path("watch-state", name, "runs", run)).mkdir(parents=True)
            (folder / "history.jsonl").write_bytes(history)
        blind_for = rng.randrange(12) if rng.random() < 0.001 else max(0, blind_for - 1)
        yield Entry(
            *(name, at, "pass", name, "inconclusive" if blind_for else "clean"),
            detail="The engine could not be reached." if blind_for else None,
            run=run,
            sha256=hashlib.sha256(history).hexdigest(),
            tokens=rng.randrange(15_000, 25_000),
            seconds=40,
            interval=HOUR,
            long_prompts=hours_ago % 6 == 0 and not blind_for,
            checks=",".join(sorted(rng.sample(["burst", "cancel", "crowd", "pairs", "retry"], 3))),
        )
        if rng.random() < 0.0002 and hours_ago > 9:
            yield Entry(name, at + 50, "alert", name, "suspect", "3 answers began too soon.", run)
            yield Entry(name, at + 8 * HOUR, "all-clear", name, "clean", "Its retest passed.")


def ledger():
    names, rng, port = [f"model-{number}" for number in range(100)], random.Random(1), free_port()
    Path("watch-state").mkdir()
    for name in names:
        Ledger(Path("watch-state")).add(a_year_of(name, time.time(), rng))
    print(f"The ledger takes {Path('watch-state/ledger.sqlite').stat().st_size / 1e6:.0f} MB.")
    for suffix in ("html", "md", "json"):
        _, seconds, memory = timed("report", "watch-state", "--out", f"month.{suffix}")
        print(f"A month's report as {suffix}: {seconds:.2f} s, {memory:.0f} MB")
    url = f"http://127.0.0.1:{free_port()}"  # nothing is there, so the passes cost nothing
    targets = (f'[[target]]\nname = "{n}"\nurl = "{url}"\ndaily_budget = "1M"\n' for n in names)
    Path("watch.toml").write_text(f"listen = {port}\n" + "".join(targets))
    with running(CANARY, "watch", "watch.toml", stderr=subprocess.DEVNULL) as watch:
        wait_for(f"http://127.0.0.1:{port}/metrics")
        began = time.perf_counter()
        page = httpx.get(f"http://127.0.0.1:{port}/", headers={"accept": "text/html"}, timeout=60)
        seconds, memory = time.perf_counter() - began, psutil.Process(watch.pid).memory_info().rss
    assert page.text.count('role="img"') == len(names)
    print(f"The status page: {seconds:.2f} s, in a watch of {memory / 1e6:.0f} MB")


if __name__ == "__main__":
    part = {"sweep": sweep, "ledger": ledger}.get(sys.argv[1] if sys.argv[1:] else "")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        part(*sys.argv[2:]) if part else sys.exit(__doc__)
