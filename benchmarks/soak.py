"""How a soak's own cost grows with its requests: soak.py

It measures the `canary` that is installed beside this Python, scanning and then judging again.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from load import CANARY, HERE, measure

BUDGETS = ("2.45M", "24.5M")  # about 10,000 and 100,000 requests


def soak(url, budget):
    limits = ("--context", 512, "--budget", budget)
    scanning = measure([CANARY, "scan", url, "--probe", "soak", *limits, "--out", budget])
    judging = measure([CANARY, "report", budget, "--out", f"{budget}.html"])
    with Path(budget, "history.jsonl").open() as history:
        requests = sum(line.startswith('{"event":"request"') for line in history)
    print(f"{requests:>8,} requests   scan {scanning}   report {judging}", flush=True)
    return requests, scanning.cpu, judging.cpu


def main():
    command = [sys.executable, HERE / "fast_server.py"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            os.chdir(folder)
            url = server.stdout.readline().strip()
            small, large = (soak(url, budget) for budget in BUDGETS)
        finally:
            server.terminate()
    requests, scanning, judging = (
        after / before for before, after in zip(small, large, strict=True)
    )
    print(
        f"{requests:.1f} times the requests: {scanning:.1f} times the CPU, {judging:.1f} to judge"
    )


if __name__ == "__main__":
    main()
