"""How often the verdict is right, on seeded bundled engines: detection.py [PART...] [--scale S]

With FAULT=NAME in the environment, `faults` tries only that one.
"""

import argparse
import os
import random
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import canary
from canary.engine.config import HABITS, Config
from canary.engine.server import serving

SMALL = Config(pool=1024, decode_pool=4608, context=4096, prefill_seconds=0.1, token_seconds=0.0005)
# For `full`, a pool that holds the context, so that the overflow probe cannot take the credit.
ROOMY = replace(SMALL, pool=2048, context=2048, decode_pool=8192, prefill_seconds=0.04)
FAMILY_FAULTS = {
    "stale-pages": replace(SMALL, prefill_seconds=0.04),
    "stale-row": ROOMY,
    "stale-cache": ROOMY,
    "undrained-output": replace(ROOMY, token_seconds=0.002),
    "prefix-collision": ROOMY,
    "skipped-chunk": ROOMY,
    "shared-cache": ROOMY,
}
FULL = {"probe": "full", "key_env": ["KEY_A", "KEY_B"]}


def scan(job):
    config, options = job
    os.environ.update(KEY_A="key-a", KEY_B="key-b")
    with serving(config) as server, tempfile.TemporaryDirectory() as out:
        run = canary.scan(server.url, out=out, yes=True, **options)
        return run.verdict, {w.code for w in run.warnings}, run.tokens_sent, str(run).split("\n")[0]


def faulty(config, fault, **changes):
    return replace(config, faults=frozenset({fault}), **changes)


def report(label, results, expected):
    print(f"{label:<44}{dict(Counter(verdict for verdict, *_ in results))}", flush=True)
    for reason, times in Counter(
        r for verdict, *_, r in results if verdict not in expected
    ).items():
        print(f"    {times} x {reason}")


def quick(run_all, scale):
    incident, options = Config(prefill_seconds=4), {"probe": "quick"}
    for label, config in (("sound", incident), ("faulty", faulty(incident, "stale-pages"))):
        jobs = [(replace(config, seed=seed, customers=seed % 2), options) for seed in range(4)]
        results = run_all(jobs)
        pools = max(tokens for _, _, tokens, _ in results) / incident.pool
        report(f"quick, {label}: at most {pools:.2f} pools", results, ("clean", "suspect", "leak"))


def replicas(run_all, scale):
    config = faulty(SMALL, "stale-pages", replicas=8)
    jobs = [(replace(config, seed=seed), {"replicas": 8}) for seed in range(round(20 * scale))]
    report("one faulty replica of eight", run_all(jobs), ("leak", "suspect"))


def habits(run_all, scale):
    def awkward(seed):
        dice = random.Random(seed)
        chosen = frozenset(habit for habit in HABITS if dice.random() < 0.3)
        # With neither a count nor whole words, lengths are too far off for a body limit.
        chosen -= {"split-words"} if "no-usage" in chosen else set()
        pool = dice.choice([1024, 4608])
        return replace(SMALL, pool=pool, habits=chosen, replicas=dice.choice([1, 2]), seed=seed)

    jobs = [(awkward(seed), {"context": 4096}) for seed in range(round(1000 * scale))]
    report("sound engines, with random habits", run_all(jobs), ("clean",))


def faults(run_all, scale):
    for fault, config in FAMILY_FAULTS.items():
        if os.environ.get("FAULT", fault) != fault:
            continue
        for rate in (1, 0.05):
            seeds = range(round(20 * scale))
            results = run_all(
                [(faulty(config, fault, fault_rate=rate, seed=s), FULL) for s in seeds]
            )
            named = [
                (fault if fault in warnings else verdict, *rest)
                for verdict, *rest in results
                for warnings in rest[:1]
            ]
            report(f"full, {fault} at {rate:.0%}", named, ("leak", "suspect", fault))


def sound(run_all, scale):
    def engine(seed):
        chosen = frozenset({"declines"} if seed % 4 == 0 else ())
        return replace(
            ROOMY if seed % 2 else FAMILY_FAULTS["stale-pages"], habits=chosen, seed=seed
        )

    results = run_all([(engine(seed), FULL) for seed in range(round(200 * scale))])
    report("full, sound engines", results, ("clean",))
    print(f"    with a shared-cache warning: {sum('shared-cache' in r[1] for r in results)}")


PARTS = {part.__name__: part for part in (quick, replicas, habits, faults, sound)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--scale", type=float, default=1, help="the share of the runs to make")
    parser.add_argument("--workers", type=int, default=3 * os.cpu_count())
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.workers) as pool:
        for name in arguments.parts or PARTS:
            PARTS[name](lambda jobs: list(pool.map(scan, jobs)), arguments.scale)
