"""Embeddings and rerank."""

import hashlib
import random

import pytest
from support.engines import codes, everything_in, exit_of_its_script, probe_file
from support.watching import configure, once

import canary
from canary.engine.engine import Engine

FEW = {"trials": 2, "tenants": 4}


def vector_of(text, noise=0.0):
    digests = [hashlib.sha256(word.encode()).digest() for word in text.split()]
    return [
        sum(each) / len(each) - 127.5 + random.gauss(0, noise)
        for each in zip(*digests, strict=True)
    ]


def serving(rows_for, field="input"):
    def behave(call):
        if field not in call.body:
            return call.reply(422, {"error": f"missing field `{field}`"})
        if any(len(text.split()) > 512 for text in call.body[field]):
            return call.reply(500, {"error": {"message": "input is too large to process"}})
        return call.reply(200, rows_for(call.body[field]))

    return behave


def embeddings(spoil=lambda rows: rows, noise=0.0):
    def rows_for(inputs):
        vectors = spoil([vector_of(text, noise * (len(inputs) > 1)) for text in inputs])
        return {"data": [{"index": at, "embedding": each} for at, each in enumerate(vectors)]}

    return serving(rows_for)


def scores(inputs, echo=lambda inputs: inputs):
    rows = zip(inputs, echo(inputs), strict=True)
    rows = [{"index": n, "score": vector_of(t)[0], "text": e} for n, (t, e) in enumerate(rows)]
    return sorted(rows, key=lambda row: -row["score"])


@pytest.mark.parametrize(
    ("route", "behave", "verdict"),
    [
        ("embeddings", embeddings(noise=3), "clean"),
        ("embeddings", embeddings(lambda rows: rows[::-1]), "suspect"),
        ("embeddings", embeddings(lambda rows: rows[:7]), "suspect"),
        ("embeddings", embeddings(lambda rows: [[1.0]] * len(rows)), "inconclusive"),
        ("api/embed", serving(lambda texts: {"embeddings": list(map(vector_of, texts))}), "clean"),
        ("rerank", serving(scores, "texts"), "clean"),
        ("rerank", serving(lambda texts: scores(texts, reversed), "documents"), "suspect"),
    ],
)
def test_the_noise_comes_from_controls_whatever_the_reply_looks_like(mock, route, behave, verdict):
    probe = probe_file({"kind": "batches", "arms": ["mixed"]} | FEW, {"kind": "long-inputs"})
    assert canary.scan(f"{mock(behave).url}/{route}", probe=probe).verdict == verdict


def swapping_behind_a_cache():
    known = {}

    def rows_for(inputs):
        new = [text for text in dict.fromkeys(inputs) if text not in known]
        known.update(zip(new, (vector_of(text) for text in reversed(new)), strict=True))
        return {"embeddings": [known[text] for text in inputs]}

    return serving(rows_for)


def scoring(*, keys_on_the_query):
    known = {}

    def behave(call):
        asked = set(call.body["query"].lower().strip("?").split())
        key = call.body["query"] * keys_on_the_query
        rows = [
            {"index": at, "score": known.setdefault((key, text), len(asked & {*text.split()}))}
            for at, text in enumerate(call.body["documents"])
        ]
        call.reply(200, {"results": rows[: call.body.get("top_n", 3)]})

    return behave


@pytest.mark.parametrize(
    ("route", "behave", "verdict"),
    [
        ("embeddings", swapping_behind_a_cache(), "suspect"),
        ("rerank", scoring(keys_on_the_query=False), "suspect"),
        ("rerank", scoring(keys_on_the_query=True), "clean"),
    ],
)
def test_a_cache_does_not_hide_a_wrong_value(mock, no_wait_for_storing, route, behave, verdict):
    probe = probe_file({"kind": "batches", "arms": ["uncached"]} | FEW)
    assert canary.scan(f"{mock(behave).url}/{route}", probe=probe).verdict == verdict


def cut_under_the_refusal(call):
    cut = lambda text: " ".join(text.split()[:256])  # noqa: E731
    serving(lambda texts: {"embeddings": [vector_of(cut(text)) for text in texts]})(call)


def cut_after_a_passing_error(call):
    [text] = call.body["input"]
    if (
        len(text) > 2000
        and sum(len(each.body["input"][0]) > 2000 for each in call.server.calls) < 3
    ):
        return call.reply(502, "Bad Gateway")
    return call.reply(200, {"embeddings": [vector_of(text[:2000])]})


def cut_with_noise(call):
    [text] = call.body["input"]
    noise = random.Random(text)
    vector = [each + noise.random() / 100 for each in vector_of(text[:2000])]
    call.reply(200, {"embeddings": [vector], "prompt_eval_count": len(text[:2000].split())})


def left_out_of_a_batch(call):
    if call.body["input"][1:]:
        call.body["input"] = [text for text in call.body["input"] if len(text) < 2000]
    embeddings()(call)


@pytest.mark.parametrize(
    "behave",
    [cut_under_the_refusal, cut_after_a_passing_error, cut_with_noise, left_out_of_a_batch],
)
def test_each_shape_of_a_cut_is_found(mock, behave):
    run = canary.scan(f"{mock(behave).url}/embeddings", probe="long-inputs", budget="5M")
    assert codes(run.findings) == {"silent-cut"}


@pytest.mark.slow
@pytest.mark.parametrize("route", ["embeddings", "rerank"])
@pytest.mark.parametrize(
    ("fault", "code"), [("misplaced-values", "wrong-value"), ("cut-inputs", "silent-cut")]
)
def test_each_fault_is_found_reproduced_and_verified(
    engine, no_wait_for_storing, route, fault, code
):
    faulty, sound = (f"{each.url}/{route}" for each in (engine(fault), engine()))
    run = canary.scan(faulty, **FEW)
    assert (run.verdict, codes(run.findings)) == ("suspect", {code})
    assert [exit_of_its_script(run, url) for url in (faulty, sound)] == [4, 0]
    verdicts = [canary.verify(run, url, trials=3, yes=True).verdict for url in (faulty, sound)]
    assert verdicts == ["suspect", "clean"]


def test_a_pass_says_so_and_keeps_no_value(mock):
    server = mock(embeddings(lambda rows: [[*row, 0.123456] for row in rows]))
    run = canary.scan(f"{server.url}/embeddings", keep_text=True, **FEW)
    assert (run.verdict, "Nothing was tested" in str(run)) == ("clean", False)
    assert "0.123456" not in everything_in(run.path)


def test_a_chat_scan_of_an_embedding_model_says_which_url_to_use(mock):
    embeds = embeddings()
    server = mock(lambda c: embeds(c) if c.path == "/v1/embeddings" else c.reply(404, "Not Found"))
    run = canary.scan(server.url)
    assert (run.verdict, f"Scan {server.url}/v1/embeddings" in str(run)) == ("inconclusive", True)


@pytest.mark.slow
def test_the_watch_finds_a_cut_and_clears_it(engine, no_wait_for_storing):
    server = engine("cut-inputs")
    configure({"url": f"{server.url}/embeddings", "short_checks": "20k", "tenants": 4, "trials": 2})
    assert once().alert == "suspect"
    server.engine = Engine(engine().engine.config)
    assert once().alert == "clean"


def swapping(is_struck):
    return lambda rows: rows[::-1] if is_struck(len(rows)) else rows


@pytest.mark.parametrize(
    ("spoil", "most", "verdict"),
    [
        (swapping(lambda size: size == 2), 1000, "suspect"),
        (lambda rows: rows[:64] + rows[: len(rows) - 64] if rows[64:] else rows, 1000, "suspect"),
        (swapping(lambda size: size > 16), 20, "suspect"),
        (swapping(lambda size: size > 2), 3, "suspect"),
        (lambda rows: rows, 20, "clean"),
        (lambda rows: rows, 3, "clean"),
    ],
)
def test_batches_go_from_two_inputs_to_the_most_that_is_taken(mock, spoil, most, verdict):
    def behave(call):
        if len(call.body["input"]) > most:
            return call.reply(413, {"error": "The batch is too large."})
        return embeddings(spoil)(call)

    probe = probe_file({"kind": "batches", "arms": ["new", "smallest", "largest"], "trials": 6})
    run = canary.scan(f"{mock(behave).url}/embeddings", probe=probe)
    assert run.verdict == verdict, str(run)
    assert verdict == "suspect" or f"batches of over {most} inputs" in str(run)
