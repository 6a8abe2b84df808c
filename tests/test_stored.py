"""Stored responses, conversations, files and batches."""

import itertools
import signal

import pytest
from support.engines import (
    CANARY,
    codes,
    everything_in,
    exit_of_its_script,
    probe_file,
    saved_verdict,
    wait_until,
)
from support.watching import configure, once

import canary
from canary.engine.objects import Objects
from canary.engine.replica import EngineError
from canary.model.store import Writer

EVERY_KIND = {"kind": "stored", "objects": ["response", "conversation", "file", "batch"]}


def kinds_in(server):
    return sorted(stored.kind for stored in server.engine.objects.values())


def test_a_sound_store_passes_and_only_the_batch_remains(engine, two_keys):
    server = engine()
    run = canary.scan(server.url, probe=probe_file(EVERY_KIND), key_env=two_keys)
    assert (run.verdict, kinds_in(server)) == ("clean", ["batches"])
    assert [row["status"] for row in saved_verdict(run)["coverage"]] == ["sound"] * 4
    [left] = run.warnings
    assert next(iter(server.engine.objects)) in left.message


def test_a_shared_store_is_suspect_can_be_accepted_and_is_verified(engine, two_keys):
    faulty, sound = engine("unowned-objects"), engine()
    run = canary.scan(faulty.url, probe="stored", key_env=two_keys)
    assert (run.verdict, codes(run.findings), kinds_in(faulty)) == (
        "suspect",
        {"shared-object"},
        [],
    )
    assert all(way in str(run) for way in ("continue a response", "read a conversation"))
    accepting = {"key_env": two_keys, "accept": ["shared-object"]}
    assert canary.scan(faulty.url, probe="stored", **accepting).verdict == "clean"
    assert [exit_of_its_script(run, each.url) for each in (faulty, sound)] == [4, 0]
    again = [canary.verify(run, each.url, key_env=two_keys).verdict for each in (faulty, sound)]
    assert (again, kinds_in(faulty), kinds_in(sound)) == (["suspect", "clean"], [], [])
    assert canary.verify(run, sound.url, key_env=two_keys[:1]).verdict == "inconclusive"


def test_a_customers_id_in_a_listing_is_neither_asked_for_nor_kept(engine, two_keys):
    server = engine("unowned-objects")
    name = Objects(server.engine, type("Request", (), {"headers": {}}))._keep("files")
    run = canary.scan(server.url, probe="stored", key_env=two_keys, keep_text=True)
    assert (list(server.engine.objects), name in everything_in(run.path)) == ([name], False)


def test_a_route_that_the_server_lacks_costs_one_request(mock, two_keys):
    server = mock(lambda c: c.honest() if c.path.endswith("completions") else c.reply(404, ""))
    probe = probe_file({"kind": "plain", "trials": 2}, {"kind": "stored", "objects": ["response"]})
    run = canary.scan(server.url, probe=probe, key_env=two_keys)
    assert (run.verdict, "the API stores no response" in str(run)) == ("clean", True)
    assert [call.path for call in server.calls if "completions" not in call.path] == [
        "/v1/responses"
    ]


@pytest.fixture
def undeletable(monkeypatch):
    serve = Objects.serve

    async def refusing(self):
        if self._request.method == "DELETE":
            raise EngineError(405, "Method Not Allowed")
        return await serve(self)

    monkeypatch.setattr(Objects, "serve", refusing)


def test_the_watch_makes_no_second_object_of_a_kind_that_it_could_not_delete(
    engine, two_keys, undeletable
):
    server = engine("unowned-objects")
    configure({"url": server.url, "key_env": two_keys, "probe": "stored"})
    assert [once().alert for _ in range(3)] == ["suspect"] * 3
    assert kinds_in(server) == ["conversations", "files", "responses"]


@pytest.mark.parametrize(
    ("status", "verdict"), [(404, "clean"), (500, "clean"), (502, "inconclusive")]
)
def test_only_the_servers_own_error_shows_that_a_stranger_is_kept_out(
    engine, two_keys, monkeypatch, status, verdict
):
    def is_reached(self, stored):
        if stored.owner != self._key:
            raise EngineError(status, "No.")
        return True

    monkeypatch.setattr(Objects, "_is_reached", is_reached)
    probe = probe_file({"kind": "stored", "objects": ["file"]})
    assert canary.scan(engine().url, probe=probe, key_env=two_keys).verdict == verdict


def test_the_output_of_a_batch_is_tried_too(engine, two_keys, monkeypatch):
    def is_reached(self, stored):
        return stored.owner == self._key or stored.content.startswith("The")

    monkeypatch.setattr(Objects, "_is_reached", is_reached)
    probe = probe_file({"kind": "stored", "objects": ["batch"]})
    assert (
        "the output of a batch"
        in canary.scan(engine().url, probe=probe, key_env=two_keys).findings[0].message
    )


def test_ctrl_c_deletes_what_was_stored(engine, two_keys, start):
    server = engine()
    keys = [word for name in two_keys for word in ("--key-env", name)]
    scan = start(*CANARY, "scan", server.url, "--probe", "stored", "--trials", 5000, "--yes", *keys)
    wait_until(lambda: server.engine.objects)
    scan.send_signal(signal.SIGINT)
    assert (scan.wait(60), kinds_in(server)) == (5, [])


@pytest.mark.parametrize(("faults", "verdict"), [(["unowned-objects"], "suspect"), ([], "clean")])
def test_objects_are_found_and_deleted_through_other_replicas_404s(
    engine, two_keys, monkeypatch, faults, verdict
):
    serve, turns = Objects.serve, itertools.count(1)

    async def one_replica_in_five(self):
        if self._request.match_info["rest"] and next(turns) % 5:
            raise EngineError(404, "No such object.")
        return await serve(self)

    monkeypatch.setattr(Objects, "serve", one_replica_in_five)
    server = engine(*faults)
    run = canary.scan(server.url, probe="stored", key_env=two_keys)
    assert (run.verdict, kinds_in(server)) == (verdict, [])
    assert len(run.requests().query("purpose == 'read a file'")) > (0 if faults else 15)


def test_a_closed_terminal_leaves_no_object(engine, two_keys, start):
    server = engine()
    keys = [word for name in two_keys for word in ("--key-env", name)]
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, a child would ignore it
    scan = start(*CANARY, "scan", server.url, "--probe", "stored", "--trials", 5000, "--yes", *keys)
    signal.signal(signal.SIGHUP, before)
    wait_until(lambda: server.engine.objects)
    scan.send_signal(signal.SIGHUP)
    assert (scan.wait(60), kinds_in(server)) == (5, [])


def test_a_full_disk_leaves_no_object(engine, two_keys, monkeypatch):
    server, append = engine(), Writer.append

    def fills_up(self, event):
        if len(server.engine.objects) > 1 and not self._failure:
            self._file.close()
            self._file = open("/dev/full", "wb", buffering=0)  # noqa: SIM115, PTH123
        append(self, event)

    monkeypatch.setattr(Writer, "append", fills_up)
    run = canary.scan(server.url, probe="stored", key_env=two_keys)
    assert (run.verdict, "No space left" in str(run)) == ("inconclusive", True)
    assert kinds_in(server) == []


@pytest.mark.parametrize("status", [429, 500, 502, 503])
def test_a_passing_error_leaves_no_object(engine, two_keys, monkeypatch, status):
    serve, tried = Objects.serve, set()

    async def fails_once(self):
        if self._request.method == "DELETE" and self._request.path not in tried:
            tried.add(self._request.path)
            raise EngineError(status, "Try again in 0.01s.")
        return await serve(self)

    monkeypatch.setattr(Objects, "serve", fails_once)
    server = engine()
    run = canary.scan(server.url, probe="stored", key_env=two_keys)
    assert (run.verdict, kinds_in(server)) == ("clean", [])
