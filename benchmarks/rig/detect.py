"""How often a default scan is right on real KV pages.

Run it with the Python that has the rig's requirements, and with `canary` on PATH.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

SIZE = "context=2048,pool=12000"
CASES = {
    "stale-chunk": "fault=stale,span=256,over=512",
    "stale-page": "fault=stale,span=16,over=256",
    "wiped-chunk": "fault=wiped,span=256,over=512",
    "incident": "fault=overflow,prefill=1024",
    "sound": "fault=none",
    "always-thinks": "thinking=always",
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def scan(port: int, folder: Path, flags: list[str]) -> str:
    """Scans one engine, prints what came of it, and returns the verdict."""
    url = f"http://127.0.0.1:{port}"
    command = ["canary", "scan", url, "--yes", "--json", "--out", str(folder), *flags]
    run = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    codes = ", ".join(finding["code"] for finding in run["findings"])
    tokens = run["tokens_sent"] + run["tokens_generated"]
    print(
        f"  {run['verdict']} ({codes}); safe_tokens {run['safe_tokens']}; {run['requests']:,} "
        f"requests, {tokens:,} tokens, {run['seconds']:.0f} s; {folder}",
        flush=True,
    )
    return run["verdict"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `canary scan`.")
    parser.add_argument("model", metavar="MODEL", help="a folder of safetensors")
    parser.add_argument("--case", action="append", choices=CASES, help="by default, all")
    parser.add_argument("--scans", type=int, default=3, help="of each case")
    parser.add_argument("--four-bits", action="store_true", help="as for serve.py")
    arguments, flags = parser.parse_known_args()
    ports = {name: free_port() for name in arguments.case or CASES}
    command = [sys.executable, str(Path(__file__).with_name("serve.py")), arguments.model]
    command += [f"port={port},{SIZE},{CASES[name]}" for name, port in ports.items()]
    command += ["--four-bits"] if arguments.four_bits else []
    runs = Path(tempfile.mkdtemp(prefix="rig-"))
    with subprocess.Popen(command, stdout=subprocess.PIPE) as rig:
        try:
            if not rig.stdout.readline():
                sys.exit("The rig did not start.")
            for name, port in ports.items():
                print(name, flush=True)
                folders = (runs / f"{name}-{number + 1}" for number in range(arguments.scans))
                print(" ", dict(Counter(scan(port, folder, flags) for folder in folders)))
        finally:
            rig.terminate()


if __name__ == "__main__":
    main()
