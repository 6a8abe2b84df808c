"""How often the verdict is right, on seeded bundled engines: detection.py [PART...] [--scale S]

With FAULT=NAME,NAME in the environment, `power` and `faults` try only those, and with
RATE=0.25, `power` tries only that rate.
"""

import argparse
import json
import math
import os
import random
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import canary
from canary.engine.config import HABITS, Config
from canary.engine.server import serving
from canary.scanning.planning.probe import load_probe

SMALL = Config(pool=1024, decode_pool=4608, context=4096, prefill_seconds=0.04, token_seconds=0)
ROOMY = replace(SMALL, pool=2048, context=2048, decode_pool=8192, token_seconds=0.0005)
INCIDENT = Config(prefill_seconds=1, token_seconds=0)
SCALED = Config(pool=21_290, decode_pool=37_500, context=32_768, prefill_seconds=0.04)  # 1/32
# The steps of `full` that are meant for each fault. Its other steps could only add chances.
OVER_THE_POOL = ("plant", "overflow", "donors")
STEPS_FOR = {
    "stale-pages": OVER_THE_POOL,
    "silent-refusal": OVER_THE_POOL,
    "truncation": OVER_THE_POOL,
    "lost-refusal": OVER_THE_POOL,
    "stale-row": ("burst", "crowd"),
    "stale-cache": ("revisit",),
    "undrained-output": ("cancel",),
    "prefix-collision": ("shared-prefix",),
    "image-blind-cache": ("pairs",),
    "shared-cache": ("cache-sharing",),
    "wiped-pages": ("depth",),
    "skipped-chunk": ("depth",),
    "crossed-transfer": ("depth",),
    "lost-head": ("depth",),
    "lost-page": ("depth",),
    "lost-chunk": ("depth",),
    "mixed-up-sessions": ("conversation",),
}
POOLS_LEFT = 1460  # of the default budget of `full` at the incident's size, after a whole pass
# One fault shows as a warning, and one needs both requests of a pair to slip.
WARNING_OF = {"silent-refusal": "unclean-refusal"}
SLIPS_NEEDED = {"image-blind-cache": 2}
OF_DECODING = ("stale-row", "undrained-output")
OF_OVERFLOW = [step.name for step in load_probe("overflow").steps] + ["safe-length"]
FULL = {"probe": "full", "key_env": ["KEY_A", "KEY_B"]}

# Faults that show no canary and take the usual time, each with the step that is to see it.
BUSY = replace(SMALL, pool=1024, context=1024, customers=2, prefill_seconds=0.01)
AT_ONE_LENGTH = {"kind": "lengths", "tokens": 900, "prove": False}
SILENT_FAULTS = {
    "crossed-transfer": (BUSY, AT_ONE_LENGTH),
    "wiped-pages": (replace(BUSY, decode_pool=1024), {"kind": "crowd", "tokens": 900}),
}


@dataclass(frozen=True)
class Result:
    verdict: str
    warnings: set[str]
    tokens: int
    reason: str
    sees: float | None  # the best of its `overflow` rows, or else of all its rows
    replicas: dict[str, str]
    safe_tokens: int | None
    short_checks: int  # the tokens that they sent and generated
    most_trials: int  # at one length
    requests: int
    round_trips: int
    generated: int  # tokens
    cpu: float  # seconds of the client's; the engine has a thread of its own


def as_toml(step):
    return "[[step]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in step.items())


def scan(job):
    config, options = job
    os.environ.update(KEY_A="key-a", KEY_B="key-b")
    random.seed(config.seed)
    with serving(config) as server, tempfile.TemporaryDirectory() as folder:
        if steps := (options := dict(options)).pop("steps", None):
            options["probe"] = str(probe := Path(folder, "probe.toml"))
            probe.write_text("".join(map(as_toml, steps)))
        began = time.thread_time()
        run = canary.scan(server.url, out=Path(folder, "run"), yes=True, **options)
        cpu, trips = time.thread_time() - began, round_trips(run)
        saved, table = json.loads((run.path / "verdict.json").read_text()), run.requests()
    short = table[~table.step.isin(OF_OVERFLOW)]
    trials = table.query("purpose == 'probe'").tokens.value_counts()
    rows = [row for row in saved["coverage"] if row["family"] == "overflow"] or saved["coverage"]
    sees = min((row["sees"] for row in rows if row["sees"]), default=None)
    warnings = {warning.code for warning in run.warnings}
    reason = f"seed {config.seed}: {saved['reason']}"
    return Result(
        *(run.verdict, warnings, run.tokens_sent, reason, sees, run.replicas, run.safe_tokens),
        short_checks=int(short.tokens.sum() + short.answer_tokens.sum()),
        most_trials=max(trials, default=0),
        requests=len(table),
        round_trips=trips,
        generated=saved["tokens_generated"],
        cpu=cpu,
    )


def round_trips(run):
    """Returns the longest chain of requests that each began after the one before had ended."""
    depths, deepest_ended = {}, 0
    for line in (run.path / "history.jsonl").read_text().splitlines():
        event = json.loads(line)
        if event["event"] == "request":
            depths[event["id"]] = deepest_ended + 1
        elif event["event"] == "response":
            deepest_ended = max(deepest_ended, depths[event["id"]])
    return deepest_ended


def faulty(config, fault, **changes):
    return replace(config, faults=frozenset({fault}), **changes)


def seeded(config, options, scans):
    return [(replace(config, seed=seed), options) for seed in range(max(1, round(scans)))]


def chosen(faults):
    return [fault for fault in faults if fault in os.environ.get("FAULT", fault).split(",")]


def report(label, results, expected=None):
    print(f"{label:<64}{dict(Counter(result.verdict for result in results))}", flush=True)
    for result in results:
        if expected and result.verdict not in expected:
            print(f"    {result.verdict}, {result.reason}", flush=True)


def cost(run_all, scale):
    """At the incident's size, in pools of 681,280 tokens."""
    leaking = faulty(INCIDENT, "stale-pages")
    for label, config, options in (
        ("pass, refuses over its pool", INCIDENT, {}),
        ("pass, with two keys", INCIDENT, {"key_env": FULL["key_env"]}),
        ("pass, holds the context", replace(INCIDENT, pool=2_040_000), {}),
        ("proof", leaking, {}),
        ("proof, with --pool", leaking, {"pool": INCIDENT.pool}),
        ("quick, sound", INCIDENT, {"probe": "quick"}),
        ("quick, faulty", leaking, {"probe": "quick"}),
        ("full, refuses over its pool", INCIDENT, FULL),
    ):
        results = run_all(seeded(config, options, 2 * scale))
        sees = f", sees {results[0].sees:.1%}" if results[0].verdict == "clean" else ""
        report(f"{label}: at most {max(map(pools, results)):.2f} pools{sees}", results)
        if label.startswith("pass"):
            print(f"    of that, short checks: {max(r.short_checks for r in results):,} tokens")


def hints(run_all, scale):
    """The incident on a busy engine that hides its limits."""
    hidden = Config(customers=4, habits=frozenset({"hidden-limits"}), token_seconds=0)
    context, pool = {"context": hidden.context}, {"pool": hidden.pool}
    quiet, ample = replace(hidden, customers=0), {"budget": "100M"}
    for label, config, options in (
        ("--context, with $5", hidden, context | {"price": 1.4, "max_cost": 5}),
        ("no hint", hidden, ample),
        ("--context", hidden, context | ample),
        ("--pool", hidden, pool),
        ("--pool and --context", hidden, pool | context),
        # With no customers, no luck decides when the proof comes.
        ("quiet, no hint", quiet, ample),
        ("quiet, --context", quiet, context | ample),
        ("quiet, --pool", quiet, pool),
    ):
        scans = (20 if config.customers else 3) * scale
        results = run_all(seeded(faulty(config, "stale-pages"), options, scans))
        spent = sorted(map(pools, results))
        cost = f"median {statistics.median(spent):.2f}, at most {spent[-1]:.2f}"
        report(f"{label}: {cost}", results, ("leak", "suspect"))


def pools(result, config=INCIDENT):
    return result.tokens / config.pool


def power(run_all, scale):
    """Each rate gets the fewest trials with which a sound engine's report claims to see it."""
    for fault in chosen(SILENT_FAULTS):
        config, step = SILENT_FAULTS[fault]
        for rate in map(float, os.environ.get("RATE", "0.5,0.25,0.1,0.05").split(",")):
            for trials in count(math.ceil(math.log(0.05) / math.log(1 - rate))):
                # Unstreamed, a scan takes a third of the CPU.
                options = {"steps": [step | {"trials": trials}], "stream": False}
                [sound] = run_all(seeded(config, options, 1))
                assert sound.verdict == "clean", sound
                if sound.sees <= rate:
                    break
            results = run_all(seeded(faulty(config, fault, fault_rate=rate), options, 200 * scale))
            report(f"{fault} at {rate:.0%}, {trials} trials (sees {sound.sees:.1%})", results)


def awkward(seed):
    rng = random.Random(seed)
    some = frozenset(habit for habit in HABITS if rng.random() < 0.3)
    pool, replicas = rng.choice([1024, 4608]), rng.choice([1, 2])
    return replace(SMALL, pool=pool, habits=some, replicas=replicas, minute=2, seed=seed)


def habits(run_all, scale):
    """A model that fades with length cannot pass the open question, so it is counted apart."""
    engines = [awkward(seed) for seed in range(round(200 * scale))]
    forgetful = [config for config in engines if "forgetful" in config.habits]
    others = [config for config in engines if config not in forgetful]
    for label, configs, options, expected in (
        ("sound engines, with random habits", others, {}, ("clean",)),
        ("forgetful ones", forgetful, {}, ("clean", "inconclusive")),
        ("forgetful ones, with --echo-only", forgetful, {"echo_only": True}, ("clean",)),
    ):
        results = run_all([(config, options | {"context": 4096}) for config in configs])
        report(label, results, expected)
        for figure in ("tokens", "short_checks", "most_trials") if results else ():
            values = [getattr(result, figure) for result in results]
            print(f"    {figure}: median {statistics.median(values):,.0f}, at most {max(values):,}")


def soaks(run_all, scale):
    options = {"probe": "soak", "budget": "1M", "context": 4096, "key_env": FULL["key_env"]}
    results = run_all([(awkward(seed), options) for seed in range(round(20 * scale))])
    report("soaks of sound engines, with random habits", results, ("clean",))


def replicas(run_all, scale):
    for label, other_pool in (("refuse", None), ("serve", 4608)):
        config = faulty(SMALL, "stale-pages", replicas=8, other_pool=other_pool)
        results = run_all(seeded(config, {"replicas": 8}, 20 * scale))
        report(f"one faulty replica of eight; the rest {label}", results, ("leak", "suspect"))


def fleets(run_all, scale):
    """Named replicas. The first is the faulty one, and customers keep them all busy."""
    named = {"replica_header": "x-pair"}
    config = faulty(SMALL, "stale-pages", replicas=16, customers=1, **named)
    results = run_all(seeded(config, named | {"replicas": 16}, 20 * scale))
    report("one busy, leaking replica of 16", results, ("leak", "suspect"))
    statuses = Counter(
        ("faulty" if name == "pair-1" else "sound", status)
        for result in results
        for name, status in result.replicas.items()
    )
    for (truth, status), times in sorted(statuses.items()):
        print(f"    {truth} replicas called {status}: {times}")
    print(f"    safe_tokens, for a pool of 1,024: {dict(Counter(r.safe_tokens for r in results))}")
    print(f"    median tokens: {statistics.median(result.tokens for result in results):,.0f}")

    sound_fleets = [
        replace(awkward(seed), replicas=3, **named) for seed in range(round(20 * scale))
    ]
    options = named | {"replicas": 3, "context": 4096, "budget": "4M"}
    results = run_all([(config, options) for config in sound_fleets])
    report("sound fleets of 3, with random habits", results, ("clean",))


def faults(run_all, scale):
    for fault in chosen(STEPS_FOR):
        rate = 0.05 ** (1 / SLIPS_NEEDED.get(fault, 1))
        pace = Config.token_seconds if fault in OF_DECODING else 0  # pauses double the CPU
        config = faulty(SCALED, fault, fault_rate=rate, token_seconds=pace)
        steps = [s.table for s in load_probe("full").steps if s.name in STEPS_FOR[fault]]
        options = {"steps": steps, "key_env": FULL["key_env"], "budget": POOLS_LEFT * config.pool}
        results = run_all(seeded(config, options, 20 * scale))
        warning = WARNING_OF.get(fault)
        named = [replace(r, verdict=warning) if warning in r.warnings else r for r in results]
        median = statistics.median(pools(result, SCALED) for result in results)
        report(
            f"full, {fault} at 5%: median {median:.0f} pools", named, ("leak", "suspect", warning)
        )


def sound(run_all, scale):
    def engine(seed):
        some = frozenset({"declines"} if seed % 4 == 0 else ())
        return replace(ROOMY if seed % 2 else SMALL, habits=some, seed=seed)

    results = run_all([(engine(seed), FULL) for seed in range(round(200 * scale))])
    report("full, sound engines", results, ("clean",))


def speed(run_all, scale):
    """What a pass takes with one key, at a small size and at the incident's."""
    for size, config in (("small", SMALL), ("the incident's", INCIDENT)):
        for probe in ("standard", "quick", "full"):
            [result] = run_all([(config, {"probe": probe})])
            print(
                f"{probe}, {size}: {result.verdict}, {result.requests:,} requests, "
                f"{result.round_trips:,} round trips, {result.tokens + result.generated:,} tokens, "
                f"{result.cpu:.1f} s of CPU"
            )
    [result] = run_all([(replace(SMALL, habits=frozenset({"split-words"})), {})])
    print(f"standard, small, with words that are split: {result.requests:,} requests")


PARTS = {
    part.__name__: part
    for part in (cost, speed, hints, power, habits, soaks, replicas, fleets, faults, sound)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--scale", type=float, default=1, help="the share of the runs to make")
    parser.add_argument("--workers", type=int, default=2 * os.cpu_count())
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.workers) as pool:
        for name in arguments.parts or PARTS:
            PARTS[name](lambda jobs: list(pool.map(scan, jobs)), arguments.scale)
