"""The watch under abuse and over time: endurance.py [kills|cycles] [COUNT]"""

import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import psutil

import canary
from canary.engine.config import Config
from canary.engine.server import serving
from canary.watch.store import load_state

WATCH = [Path(sys.executable).with_name("canary"), "watch", "watch.toml"]
ENGINE = Config(pool=512, decode_pool=16_384, context=1024, prefill_seconds=0.002, token_seconds=0)


def configure(url, targets, **keys):
    shared = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    tables = (f'[[target]]\nname = "t{n}"\nurl = "{url}"\n{shared}' for n in range(targets))
    Path("watch.toml").write_text('listen = "off"\n' + "".join(tables))


def kills(server, count=50):
    """Each kill comes at a random moment after the watch has begun to work."""
    budget, rng, engine = 3000 * count, random.Random(1), server.engine
    configure(server.url, 1, daily_budget=budget, interval=0.05, keep_runs=5)
    state_file, mid_run, opened = Path("watch-state/t0/state.json"), 0, 0
    for _ in range(count):
        before = state_file.stat().st_mtime_ns if state_file.exists() else 0
        with subprocess.Popen(WATCH, stderr=subprocess.DEVNULL) as watch:
            while not state_file.exists() or state_file.stat().st_mtime_ns == before:
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.8))
            watch.kill()
        mid_run += load_state(state_file).pending is not None
        opened += len([canary.load(run) for run in Path("watch-state/t0/runs").glob("[!.]*")])
    used = sum(engine.prompt_lengths) + engine.generated
    print(f"{count} kills, {mid_run} during a pass; the state and {opened} runs opened after them")
    print(f"the engine handled {used:,} tokens of a daily budget of {budget:,}")


def cycles(server, count=1000, targets=20):
    """A cycle is one pass of one target."""
    configure(
        server.url,
        targets,
        daily_budget="100B",
        short_checks=0,
        interval=0.5,
        preflight_interval=5,
        keep_runs=3,
    )
    states = [Path(f"watch-state/t{n}/state.json") for n in range(targets)]
    with psutil.Popen(WATCH, stderr=subprocess.DEVNULL) as watch:
        try:
            for goal in range(count // 5, count + 1, count // 5):
                files = []
                while sum(sum(load_state(state).runs.values()) for state in states) < goal:
                    files.append(watch.num_fds())
                    time.sleep(1)
                disk = int(subprocess.getoutput("du -sk watch-state 2>/dev/null").split()[0])
                memory = watch.memory_info().rss / 1e6
                print(
                    f"{goal:>6} cycles: {memory:.0f} MB, {max(files)} files, {disk:,} kB on disk",
                    flush=True,
                )
        finally:
            watch.terminate()


if __name__ == "__main__":
    parts = {"kills": kills, "cycles": cycles}
    for name in sys.argv[1:2] or parts:
        with serving(ENGINE) as server, tempfile.TemporaryDirectory() as folder, chdir(folder):
            parts[name](server, *map(int, sys.argv[2:]))
