"""Proof from the text: a response quotes words that only another customer had sent.

A *run* is four words in a row, not counting the commonest. Each prompt's runs go into `sent`. Each
response's go into `said`, apart from what echoes its own prompt. A run that is in both, from two
customers, is a match, and a match with a second sign is proof.

Text is reduced to salted hashes as it is read, and the salt is never written down.
"""

import re
import secrets
from collections.abc import Iterator
from itertools import pairwise

from canary.auditing.database import Appender, Database
from canary.auditing.lists import RANKS
from canary.auditing.record import decoded

_RUN = 4  # words, not counting the commonest
_RUNS_WITH_NO_OTHER_SIGN = 5  # so eight words
_SURE = 1e-6  # the chance under which it is no accident that only the longest prompts have matches
_COMMONEST = frozenset(
    """
    a about after all also am an and any are as at be because been before but by can could did do
    does for from get had has have he her here him his how i if in into is it its just like may me
    more most my no not now of on one only or other our out over please s said say says she should
    so some such t than that the their them then there these they this those to up us very was we
    were what when where which while who why will with would yes you your
    """.split()  # noqa: SIM905
)
_TEXT_FIELDS = ("content", "text", "arguments", "reasoning", "reasoning_content", "thinking")
_WRAPPERS = ("choices", "message", "tool_calls", "function", "output", "parts", "response")
# With one of these, the model read more than the log shows.
_UNSEEN = re.compile(
    r"litellm_truncated|redacted-by-litellm|\S \.\.\. \S|^data:|\[truncated|(\.\.\.|…)$"
)
_UNSEEN_FIELDS = ("previous_response_id", "image_url", "file_id", "file_data", "source")


class Fingerprints:
    """Fills the tables `sent` and `said` with hashes of runs, and `readable` with requests' ids."""

    def __init__(self, database: Database) -> None:
        columns = {"request_id": "TEXT", "run": "BIGINT"}
        self._sent = Appender(database, "sent", columns)
        self._said = Appender(database, "said", columns)
        self._readable = Appender(database, "readable", {"request_id": "TEXT"})
        self._salt = secrets.token_hex()

    def add(self, request_id: str, prompt: object, response: object) -> None:
        """Stores hashes of each run of four words in a request's prompt, and in its response.

        The response is used only if the log has the whole prompt, and without what echoes that
        prompt.
        """
        parts = list(_prompt_parts(prompt))
        turns = [(role, _words(text)) for role, text in parts]
        # An earlier answer that is sent back is the model's text, not the customer's.
        sent = {run for role, words in turns if role != "assistant" for run in self._runs(words)}
        self._sent.add([(request_id, run) for run in sent])
        if not parts or not response or any(_UNSEEN.search(text) for _, text in parts):
            return
        self._readable.add([(request_id,)])
        own_pairs = {pair for _, words in turns for pair in pairwise(words)}
        said = {
            run
            for text in _response_parts(decoded(response))
            for stretch in _stretches_without(_words(text), own_pairs)
            for run in self._runs(stretch)
        }
        self._said.add([(request_id, run) for run in said])

    def _runs(self, words: list[str]) -> Iterator[int]:
        """Returns the salted hash of each run of these words that could prove something."""
        runs = (words[start : start + _RUN] for start in range(len(words) - _RUN + 1))
        return (hash(" ".join([self._salt, *run])) for run in runs if _is_telling(run))

    def flush(self) -> None:
        for table in (self._sent, self._said, self._readable):
            table.flush()


def _words(text: str) -> list[str]:
    """Returns a text's words in lower case, without the commonest."""
    return [word for word in re.findall(r"[^\W_]+", text.lower()) if word not in _COMMONEST]


def _is_telling(run: list[str]) -> bool:
    """Returns whether these few words could prove a quote: all differ, and at most one is tiny.

    Any model can count, or list the alphabet.
    """
    return len(set(run)) == _RUN and sum(len(word) > 2 for word in run) >= _RUN - 1


def _stretches_without(words: list[str], own: set[tuple[str, str]]) -> Iterator[list[str]]:
    """Yields the stretches that are left once each pair of words in `own` is taken out."""
    echoed = {at + n for at, pair in enumerate(pairwise(words)) if pair in own for n in (0, 1)}
    for after, before in pairwise([-1, *sorted(echoed), len(words)]):
        yield words[after + 1 : before]


def _prompt_parts(value: object, role: object = None) -> Iterator[tuple[object, str]]:
    """Yields each text and key in a prompt of any shape, with the role that it stands under.

    A field that points to something which the log lacks, such as an image, gives "[truncated]".
    """
    match decoded(value):
        case str(text):
            yield role, text
        case list(items):
            for item in items:
                yield from _prompt_parts(item, role)
        case dict(fields):
            for name, item in fields.items():
                if item and name in _UNSEEN_FIELDS:
                    yield role, "[truncated]"
                elif name not in ("role", "type"):
                    yield from _prompt_parts(item, fields.get("role", role))
                    yield role, name


def _response_parts(value: object) -> Iterator[str]:
    """Yields each text that the model wrote, in a response of any usual shape."""
    match value:
        case str(text):
            yield text
        case list(items):
            for item in items:
                yield from _response_parts(item)
        case dict(fields):
            for name in (*_WRAPPERS, *_TEXT_FIELDS):
                yield from _response_parts(fields.get(name))


# A run is rare if one customer alone ever sent it, and no response had it before that.
_MATCHES = """
CREATE TABLE matches AS
WITH holders AS (
    SELECT run, logged_requests.* FROM sent JOIN logged_requests USING (request_id)
    WHERE run IN (SELECT run FROM said)
), repeated_ids AS (
    SELECT request_id FROM served SEMI JOIN said USING (request_id) GROUP BY 1 HAVING count(*) > 1
), sayings AS (
    SELECT DISTINCT run, graded.* FROM said JOIN graded USING (request_id)
    WHERE run IN (SELECT run FROM holders)
), rare AS (
    SELECT run FROM holders GROUP BY run
    HAVING count(customer) = count(*) AND count(DISTINCT customer) = 1 AND NOT bool_or(from_canary)
        AND min(time) < (SELECT min(time) FROM sayings WHERE sayings.run = holders.run)
), sources AS (
    -- The prompt of an affected request never reached the pages.
    FROM holders ANTI JOIN (FROM affected WHERE grade < {possible}) USING (request_id)
    WHERE answered AND run IN (FROM rare)
), latest AS (
    SELECT sayings.*, sources.customer AS owner, sources.request_id AS source,
        sources.time AS sent_at,
        coalesce(sources.node, sources.replica, sources.model, '') AS source_engine
    FROM sayings ASOF JOIN sources ON sayings.run = sources.run AND sayings.time > sources.time
    WHERE sayings.customer <> sources.customer AND in_scope AND NOT own
        AND sayings.request_id NOT IN (FROM repeated_ids)
)
SELECT request_id, owner, arg_max(source, sent_at) AS source,
    min(prompt_tokens) AS prompt_tokens, bool_or(computed) AS computed,
    count(*) >= {runs} AND bool_or(engine = source_engine AND time - sent_at < INTERVAL 1 HOUR)
        AS is_long_and_recent
FROM latest GROUP BY request_id, owner
"""
# If the responses with a match are all among the longest, that is no accident.
_CHANCE_OF_THEIR_LENGTHS = """
SELECT pow(avg((prompt_tokens >= (SELECT min(prompt_tokens) FROM matches))::INT),
    (SELECT count(DISTINCT request_id) FROM matches))
FROM graded WHERE in_scope AND request_id IN (FROM readable)
"""
_PROOF = """
CREATE TABLE quotes AS
SELECT request_id, owner, source FROM matches
WHERE request_id IN (SELECT request_id FROM affected)
    OR (NOT {has_a_window} AND computed IS NULL AND {by_length});
UPDATE affected SET grade = {proven} WHERE request_id IN (SELECT request_id FROM quotes);
INSERT INTO affected BY NAME
SELECT time, request_id, customer, replica, model, engine, prompt_tokens, first_token, own,
    {proven} AS grade, FALSE AS by_speed
FROM graded SEMI JOIN quotes USING (request_id) ANTI JOIN affected USING (request_id)
"""


def prove(database: Database, *, has_a_window: bool) -> None:
    """Fills `quotes` with the responses that quote another customer, and grades them "proven".

    A model knows texts that a customer may also have sent, so shared words need a second sign. The
    response is already in `affected` or, if no faulty lengths are known (`has_a_window`), only the
    longest prompts' responses share words, beyond chance.
    """
    database.execute(_MATCHES.format(runs=_RUNS_WITH_NO_OTHER_SIGN, possible=RANKS["possible"]))
    [(chance,)] = database.execute(_CHANCE_OF_THEIR_LENGTHS).fetchall()
    by_length = chance is not None and chance <= _SURE
    database.execute(_PROOF.format(by_length=by_length, has_a_window=has_a_window, **RANKS))


def prove_nothing(database: Database) -> None:
    """Makes `quotes` empty, for an audit that reads no text."""
    database.execute("CREATE TABLE quotes (request_id TEXT, owner TEXT, source TEXT)")
