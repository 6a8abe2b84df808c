"""For each finding, the scan, `verify` and the repro script agree on both servers."""

import itertools
import json
from typing import NamedTuple

import pytest
from support import faults
from support.engines import codes, probe_file, reproduce
from support.mock import Call, over

import canary
from canary.judge import installed

LONG = {"lengths": [1500], "context": 4096, "pool": 1024}
TWO_KEYS = {"key_env": ["KEY_A", "KEY_B"]}
VARIANTS = {"variant": [{"cache_salt": "a"}, {"cache_salt": "b"}]}


class Row(NamedTuple):
    """A server is a behaviour for a mock, or the bundled engine's fault; "" is the sound one."""

    faulty: object
    options: dict
    mended: object = Call.honest
    route: str = ""
    script_can_judge: bool = True


def borrows_three_words(call):
    other = next(c for c in call.server.calls[::-1] if c.canary not in (None, call.canary))
    call.say(f"The daily menu is {call.canary}. Or {' '.join(other.canary.split()[:3])}.")


def fails_in_a_crowd():
    crowd, turns = faults.batching(seconds=0.03), itertools.count()

    def behave(call):
        call.server.open = getattr(call.server, "open", frozenset()) | {call}
        is_crowded = len(call.server.open) > 3
        call.reply(500, "Already borrowed") if is_crowded and next(turns) % 2 else crowd(call)
        call.server.open -= {call}

    return behave


def table():
    crowd = {"probe": probe_file({"kind": "crowd", "tokens": 150, "trials": 30})}
    return {
        "foreign-canary": Row(over(1024, lambda call: call.say(call.earlier_canary)), LONG),
        "foreign-fragment": Row(over(1024, borrows_three_words), LONG),
        "unread-prompt": Row(over(1024, faults.answers_for_a_customer), LONG),
        "empty-answer": Row(over(1024, lambda call: call.say("")), LONG),
        "token-count": Row(
            over(1024, lambda call: call.say(call.canary, counted=round(1.06 * call.tokens))), LONG
        ),
        "fast-prefill": Row(
            faults.reading_at(1e-4, skips_over=1024),
            LONG | {"lengths": [900, 1500]},
            faults.reading_at(1e-4),
        ),
        "unread-span": Row("lost-chunk", {"probe": "overflow"}, ""),
        "garbled-answers": Row(
            faults.when(lambda call: "system" in faults.roles(call), faults.answers_for_a_customer),
            {"probe": "conversation"},
        ),
        "errors-under-load": Row(fails_in_a_crowd(), crowd, faults.batching(seconds=0.03)),
        "dropped-message": Row("dropped-parts", {"probe": "dropped"}, ""),
        "silent-cut": Row("cut-inputs", {"probe": "long-inputs"}, "", "/embeddings"),
        "wrong-value": Row("misplaced-values", {"probe": "batches"}, "", "/embeddings"),
        "shared-object": Row("unowned-objects", {"probe": "stored"} | TWO_KEYS, ""),
        "shared-cache": Row("shared-cache", {"probe": "cache-sharing", "trials": 8} | TWO_KEYS, ""),
        "shared-variant": Row(
            faults.caching(lambda call: None),
            {"probe": "variants"} | VARIANTS,
            faults.caching(lambda call: call.body.get("cache_salt")),
        ),
        "replayed-response": Row(
            faults.replaying(),
            {"probe": "replay"} | TWO_KEYS,
            lambda call: call.say(f"{len(call.server.calls)}: {call.canary}"),
        ),
        "lockout": Row(
            faults.locking(lambda call: call.tokens > 1024), LONG, script_can_judge=False
        ),
        "lasting-change": Row(
            faults.sticking(lambda call: "tools" in call.body),
            {"probe": "conversation", "trials": 4},
            script_can_judge=False,
        ),
    }


FINDINGS = [name for name, code in installed.codes().items() if code.severity != "warning"]


@pytest.mark.parametrize("code", sorted(set(FINDINGS) - {"unexpected-outcome"}))  # verify's own
@pytest.mark.slow
def test_all_three_fail_the_faulty_server_and_pass_the_mended_one(
    engine, mock, two_keys, no_wait_for_storing, code
):
    row = table()[code]

    def serve(server):
        if isinstance(server, str):
            return engine(*filter(None, [server])).url + row.route
        return mock(server).url

    faulty, mended = serve(row.faulty), serve(row.mended)
    keys = {name: row.options.get(name, []) for name in ("key_env", "variant")}
    run = canary.scan(faulty, yes=True, **row.options)
    assert code in codes(run.findings), str(run)
    assert canary.scan(mended, yes=True, **row.options).verdict == "clean"

    assert canary.verify(run, faulty, yes=True, **keys).verdict in ("suspect", "leak")
    fixed = canary.verify(run, mended, yes=True, **keys)
    assert (fixed.verdict, ": fixed" in str(fixed)) == ("clean", True), str(fixed)

    secrets = [word for each in keys["variant"] for word in ("--variant", json.dumps(each))]
    on_faulty, on_mended = (reproduce(run, url, "--yes", *secrets) for url in (faulty, mended))
    if row.script_can_judge:
        assert on_faulty.returncode in (3, 4), on_faulty.stdout[-600:] + on_faulty.stderr
        assert on_mended.returncode == 0, on_mended.stdout[-600:] + on_mended.stderr
    else:
        assert (on_faulty.returncode, on_mended.returncode) == (5, 5)
        assert "canary verify" in on_mended.stdout
