"""Properties of the stream reader, the canary matcher, sizes and the history."""

import json
import tempfile
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter
from support.story import Story, judged

import canary
from canary.client.attribution import Attribution
from canary.client.dialects.base import installed_dialects
from canary.client.endpoint import Endpoint
from canary.client.fingerprints import Fingerprints
from canary.client.reply import Reply
from canary.client.stream import StreamReader
from canary.client.summary import summarise
from canary.config.options import Options
from canary.config.units import Length, parse_size
from canary.model import canaries, store
from canary.model.events import Request

six_words = st.lists(st.sampled_from(canaries.WORDS), min_size=6, max_size=6, unique=True)
separators = st.sampled_from([" ", ", ", "-", "_", "\n", "\\n", " 1. ", "** **"])
field_names = st.sampled_from(
    [
        "choices",
        "delta",
        "message",
        "content",
        "error",
        "errors",
        "usage",
        "prompt_tokens",
        "result",
        "tool_calls",
        "function",
        "arguments",
        "finish_reason",
        "id",
        "code",
        "type",
        "response",
        "output",
        "content_block",
        "input",
        "input_tokens",
        "stop_reason",
        "incomplete_details",
    ]
)
event_types = st.sampled_from(
    ["message_start", "content_block_delta", "error", "response.completed", "function_call"]
)
any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5) | event_types,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(field_names, inner, max_size=3),
)


def read(stream, cuts=()):
    reader = StreamReader()
    borders = [0, *sorted(cut % (len(stream) + 1) for cut in cuts), len(stream)]
    items = [item for start, end in pairwise(borders) for item in reader.feed(stream[start:end])]
    return items + list(reader.close())


@given(
    st.lists(st.text()),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.lists(st.integers()),
    st.sampled_from([None, 1]),
)
def test_events_survive_any_line_ending_and_any_chunking(texts, newline, cuts, indent):
    events = [{"text": text} for text in texts]
    lines = (json.dumps(event, ensure_ascii=False, indent=indent).split("\n") for event in events)
    stream = "".join(
        ": hi\n" + "".join(f"data: {line}\n" for line in each) + "\n" for each in lines
    )
    assert read(stream.replace("\n", newline).encode(), cuts) == events


@given(
    st.binary() | any_json.map(lambda value: json.dumps(value).encode()),
    st.sampled_from([200, 400]),
    st.sampled_from([dialect() for dialect in installed_dialects().loaded.values()]),
)
def test_any_reply_can_be_summarised_and_saved(body, status, dialect):
    reply = Reply(status=status)
    for item in read(body):
        reply.take(dialect.translate(item, reply) if isinstance(item, dict) else item)
    request = Request(
        id=1,
        at=0,
        step=1,
        role="calibration",
        purpose="measure",
        tenant="t",
        account=0,
        tokens=9,
        max_tokens=1,
        reserved=10,
    )
    labels = ("garden", "river")
    response = summarise(
        request,
        reply,
        at=0,
        alone=True,
        answerer=Attribution(Endpoint("http://engine", Options()), Options()).of(reply),
        matches=Fingerprints().of(request, reply, labels),
        labels=labels,
        issued=(),
        run="",
        is_issued=lambda _: False,
        scrub=str,
        keep_text=True,
        keep_error=True,
    )
    saved = TypeAdapter(type(response))
    assert saved.validate_json(saved.dump_json(response)) == response


def found(words, text):
    issued = canaries.Registry([(" ".join(words), "owner")])
    return max(
        (
            canaries.words_in(f)
            for f in canaries.fragments(canaries.candidate_words(text))
            if issued.matching(f)
        ),
        default=0,
    )


@given(six_words, separators, st.sampled_from([str.upper, str.title, str]), st.text())
def test_a_canary_is_found_whatever_its_case_and_punctuation(words, separator, case, noise):
    assert found(words, f"{noise} {separator.join(map(case, words))} {noise}") == 6


@given(six_words, st.integers(0, 5), st.sampled_from([[], ["xyzzy"], ["zone"]]))
def test_a_canary_is_found_with_one_word_dropped_or_changed(words, at, replacement):
    assert found(words, " ".join(words[:at] + replacement + words[at + 1 :])) >= 5


@given(six_words)
def test_three_words_or_the_wrong_order_are_no_match(words):
    assert found(words, " ".join([*words[:3], "and", "then", *reversed(words)])) == 0


@given(six_words)
def test_the_odds_count_every_shape(words):
    for size in (4, 5, 6):
        shapes = [
            shape for shape in canaries.shapes(" ".join(words)) if canaries.words_in(shape) == size
        ]
        assert canaries.chance(shapes[0], 1, 1) >= len(shapes) / len(canaries.WORDS) ** size


def test_the_word_list():
    assert len(set(canaries.WORDS)) == len(canaries.WORDS) >= 1024
    assert not {"secret", "code", "very", "sentence"} & set(canaries.WORDS)


@given(st.integers(1, 10**8))
def test_every_spelling_of_a_size(n):
    assert {
        parse_size(text)
        for text in (n, f"{n:,}", f"{n:_}", f" {n} ", f"{n // 1000}.{n % 1000:03}K")
    } == {n}
    assert Options(lengths=f"{n:,} 2k,4000").lengths == (n, 2000, 4000)


@given(st.text() | st.sampled_from(["1,5k", "1.000", "-5", "0", "1e6", "nan", "٣"]))
def test_anything_else_is_a_size_or_an_error(text):
    try:
        size = parse_size(text)
    except ValueError as error:
        assert "is not a size" in str(error)
    else:
        assert size > 0
        assert text.strip()[0] in "0123456789"
        assert text not in ("1,5k", "1.000", "1e6")


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("edge", 1000),
        ("edge - 64", 936),
        ("edge+2%", 1020),
        ("0.5*context", 2000),
        ("edge/4", 250),
        ("2k", 2000),
    ],
)
def test_relative_lengths(text, tokens):
    assert Length.parse(text).tokens(edge=1000, context=4000) == tokens


sends = st.tuples(
    st.integers(100, 5000), st.sampled_from(["answered", "refused", "hung"]), st.booleans()
)


@given(st.lists(sends, max_size=8), st.floats(0, 1))
def test_a_history_reads_back_whole_and_is_never_clean_when_cut(trials, share):
    story = Story()
    story.declare(984)
    for tokens, outcome, echo in [(984, "answered", True), *trials]:
        story.send(tokens, outcome=outcome, echo=echo)
    live = story.verdict()
    with tempfile.TemporaryDirectory() as temporary:
        folder = story.save(Path(temporary, "run"))
        assert judged(store.read(folder)) == live
        start, _, rest = (folder / store.FILE).read_text().partition("\n")
        (folder / store.FILE).write_text(f"{start}\n{rest[: int(share * (len(rest) - 2))]}")
        assert canary.load(folder).verdict != "clean"


@given(six_words, st.lists(st.integers(0, 7), max_size=14), st.integers(0, 14))
def test_the_quick_search_of_a_long_text_misses_no_shape(words, noise, at):
    issued, vocabulary = " ".join(words), [*words, "xyzzy", canaries.WORDS[0]]
    around = [vocabulary[index] for index in noise]
    for shape in canaries.shapes(issued):
        text = [*around[:at], *shape, *around[at:]]
        in_full = set(canaries.fragments(text))
        assert len(in_full) <= canaries.most_fragments(text)
        quick = canaries.shapes(issued).intersection(canaries.fragments_near(text, [issued]))
        assert quick == canaries.shapes(issued).intersection(in_full) != set()


@given(st.lists(st.sampled_from([*canaries.WORDS[:4], "xyzzy"]), max_size=30))
def test_the_candidate_words_give_every_fragment_of_a_text(words):
    candidates = canaries.candidate_words(" ".join(words))
    assert set(canaries.fragments(candidates)) == set(canaries.fragments(words))


def test_a_long_text_with_few_list_words_in_a_row_is_searched_in_full():
    prose = " ".join(f"{word} xyzzy qq" for word in canaries.WORDS * 10)
    secret = canaries.draw()
    assert canaries.candidate_words(f"{prose} {secret}") == [*secret.split(), "_", "_"]
