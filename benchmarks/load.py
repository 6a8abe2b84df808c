"""The client's own cost, against aiperf and a bare httpx client: load.py [--no-aiperf]

It measures the `canary` that is installed beside this Python, with every check and the report.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import httpx
import psutil

import canary
from canary.model.canaries import draw

HERE = Path(__file__).parent.resolve()
AIPERF = HERE.parent / ".engines/aiperf"
CANARY = Path(sys.executable).with_name("canary")
LOADS = {"A": (32, 32, 680_000), "B": (256, 2000, 1000), "C": (1000, 1000, 1_048_576)}
PAIRS = 9
PATIENCE = (
    "SERVICE_PROFILE_CONFIGURE_TIMEOUT",
    "SERVICE_PROFILE_START_TIMEOUT",
    "SERVICE_REGISTRATION_TIMEOUT",
    "SERVICE_START_TIMEOUT",
    "SERVICE_CONNECTION_PROBE_TIMEOUT",
    "DATASET_CONFIGURATION_TIMEOUT",
)


@dataclass
class Cost:
    cpu: float
    megabytes: float

    def __str__(self):
        return f"{self.cpu:7.2f} CPU s {self.megabytes:6.0f} MB"


def measure(command, **environment):
    """CPU of the whole process tree, and its peak memory, with shared pages counted once."""
    with Path("output.log").open("w") as log:
        process = psutil.Popen(
            [*map(str, command)], stdout=log, stderr=log, env=os.environ | environment
        )
    cpu, peak = {}, 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        memory = 0
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                cpu[each.pid] = sum(each.cpu_times()[:2])
                memory += each.memory_full_info().pss
        peak = max(peak, memory)
        time.sleep(0.05 if len(cpu) == 1 else 0.5)
    _, status, usage = ended
    if status:
        sys.exit(f"{command[0]} failed:\n{Path('output.log').read_text()[-3000:]}")
    return Cost(max(sum(cpu.values()), usage.ru_utime + usage.ru_stime), peak / 1e6)


def run_canary(url, out, tenants, requests, tokens):
    step = f'kind = "crowd"\ntenants = {tenants}\nrequests = {requests}\ntokens = {tokens}'
    Path("crowd.toml").write_text(f"[[step]]\n{step}\n")
    return measure([CANARY, "scan", url, "--probe", "crowd.toml", "--yes", "--out", out])


def run_aiperf(url, tenants, requests, tokens):
    flags = f"""--model m --url {url} --endpoint-type chat --streaming
        --tokenizer {AIPERF}/tokenizer
        --concurrency {tenants} --request-count {requests} --num-dataset-entries {requests}
        --isl {tokens} --osl 32 --no-gpu-telemetry --no-server-metrics --ui none"""
    patience = {f"AIPERF_{name}": "600" for name in PATIENCE}
    return measure([AIPERF / "bin/aiperf", "profile", *flags.split()], **patience)


def install_aiperf():
    if not (AIPERF / "bin/aiperf").exists():
        subprocess.run([sys.executable, "-m", "venv", AIPERF], check=True)
        subprocess.run([AIPERF / "bin/pip", "install", "-q", "aiperf==0.13.*"], check=True)
    if not (AIPERF / "tokenizer").exists():
        save = "import sys, transformers as t; t.AutoTokenizer.from_pretrained(sys.argv[1])"
        arguments = ["HuggingFaceTB/SmolLM2-135M-Instruct", AIPERF / "tokenizer"]
        command = [AIPERF / "bin/python", "-c", f"{save}.save_pretrained(sys.argv[2])", *arguments]
        subprocess.run(command, check=True)


def compare(url, name, with_aiperf):
    """The machine's speed drifts, so the two take turns, and the median pair is shown."""
    bare = [sys.executable, HERE / "bare_client.py", url, *LOADS[name]]
    pairs = [(run_canary(url, f"{name}{n}", *LOADS[name]), measure(bare)) for n in range(PAIRS)]
    pairs.sort(key=lambda pair: pair[0].cpu / pair[1].cpu)
    ours, least = pairs[PAIRS // 2]
    others = {"bare httpx": least}
    if with_aiperf:
        others["aiperf"] = run_aiperf(url, *LOADS[name])
    print(f"{name}  {'canary':<11}{ours}")
    for other, cost in others.items():
        cpu, memory = ours.cpu / cost.cpu, ours.megabytes / cost.megabytes
        print(
            f"   {other:<11}{cost}   canary uses {ratio(cpu)} the CPU, {ratio(memory)} the memory"
        )
    print(f"   ratios of CPU, all pairs: {' '.join(f'{a.cpu / b.cpu:.2f}' for a, b in pairs)}")


def ratio(value):
    return f"{value:.2f} times" if value > 0.5 else f"1/{1 / value:.1f} of"


def all_in_flight(url):
    httpx.post(f"{url}/control", json={"gather": LOADS["C"][0]})
    cost = run_canary(url, "C", *LOADS["C"])
    print(f"C  {'canary':<11}{cost}   {httpx.post(f'{url}/control', json={}).json()} in flight")


def timing_error(url):
    httpx.post(f"{url}/control", json={"hold": 0.2})
    run_canary(url, "timing", 32, 128, 680_000)
    httpx.post(f"{url}/control", json={})
    trials = canary.load("timing").requests().query("purpose == 'trial'")
    error = (trials.first_token - trials.provider_id.str[5:].astype(float)).abs() * 1000
    print(f"First token, against the server's figure: median {error.median():.1f} ms off")


def scaling(url):
    small, large = (run_canary(url, f"T{n}", 64, n, LOADS["B"][2]) for n in (2000, 20_000))
    print(f"Ten times the trials: {large.cpu / small.cpu:.1f} times the CPU")
    for requests in (40_000, 400_000):
        lengthened(Path("T2000/history.jsonl"), Path("long.jsonl"), requests)
        cost = measure([CANARY, "report", "long.jsonl", "--out", "again.html"])
        print(f"Report on {requests:>7,} requests: {cost}")


def lengthened(source, target, requests):
    """Writes a history with its trials repeated, each with a canary of its own."""
    *lines, end = source.read_text().splitlines(keepends=True)
    events = list(map(json.loads, lines))
    responses = {each["id"]: each for each in events if each["event"] == "response"}
    trials = cycle(e for e in events if e["event"] == "request" and e["purpose"] == "trial")
    with target.open("w") as file:
        file.writelines(lines)
        for number, trial in zip(range(len(responses) + 1, requests + 1), trials, strict=False):
            own = [draw()]
            answer = {"id": number, "sightings": own, "provider_id": f"chatcmpl-{number:024}"}
            print(json.dumps(trial | {"id": number, "canaries": own}), file=file)
            print(json.dumps(responses[trial["id"]] | answer), file=file)
        file.write(end)


def main():
    with_aiperf = "--no-aiperf" not in sys.argv
    if with_aiperf:
        install_aiperf()
    command = [sys.executable, HERE / "fast_server.py"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            os.chdir(folder)
            url = server.stdout.readline().strip()
            compare(url, "A", with_aiperf)
            compare(url, "B", with_aiperf)
            all_in_flight(url)
            timing_error(url)
            scaling(url)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
