"""Request logs for the audit's tests."""

import csv
import json
import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb

REAL = Path(__file__).parents[1] / "logs"
NODES = [REAL / "prefill.log.gz", REAL / "decode.log.gz"]
GATEWAY = REAL / "litellm.jsonl.gz"
TRUTH = {each["request_id"]: each for each in json.loads((REAL / "affected.json").read_text())}
START = datetime(2026, 8, 1, tzinfo=UTC)


def request(number, tokens=500, **fields):
    """One every ten seconds."""
    time = (START + timedelta(seconds=10 * number)).isoformat()
    usual = {"request_id": f"r{number}", "user": f"u{number % 7}", "prompt_tokens": tokens}
    return {"time": time, **usual, "status": 200} | fields


def traffic(count=600, seed=1):
    """For a pool of 1,000: some faulty, some refused, some cached, and one answered too soon."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        tokens = rng.randrange(995, 3000) if rng.random() < 0.02 else rng.randrange(20, 990)
        cached = tokens - 1 if rng.random() < 0.1 else 0
        row = request(number, tokens, replica=f"pair-{rng.randrange(3)}", cached_tokens=cached)
        row["first_token"] = round(0.01 + (tokens - cached) / 400 * rng.uniform(1, 3), 4)
        rows.append(row | {"status": 200 if rng.random() < 0.9 else 400})
    return [*rows, rows[-1] | request(count, 980, cached_tokens=0, first_token=0.01)]


def as_csv(rows, name="requests.csv", **style):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0], **style)
        writer.writeheader()
        writer.writerows(rows)
    return Path(name)


def as_lines(records, name="requests.jsonl"):
    Path(name).write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return Path(name)


def as_parquet(rows, columns="*", name="requests.parquet"):
    source = as_csv(rows, "source.csv")
    duckdb.connect().execute(f"COPY (SELECT {columns} FROM '{source}') TO '{name}'")
    return Path(name)


def grades(audit):
    return dict(zip(audit.affected.request_id, audit.affected.grade, strict=True))
