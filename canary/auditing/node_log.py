"""An SGLang node's whole output: its requests among start-up lines, warnings and rejections."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from canary.auditing.record import decoded

_STAMP = r"\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)[^\]]{0,40}\] "
_MESSAGE = re.compile(rf"{_STAMP}(.{{0,400}})")
_OF_A_NODE = re.compile(
    rf'{_STAMP}(?:server_args=|max_total_num_tokens=|(?:Prefill|Decode) batch|Finish: |\{{"timest)'
)
_POOL = re.compile(r"max_total_num_tokens=(\d{1,12}),.*context_len=(\d{1,12})")
_REJECTION = re.compile(
    r"Input length \((\d{1,12}) tokens\) exceeds the maximum allowed length \((\d{1,12}) "
    r".*rid='([^']+)'"
)
_ID = re.compile(r"""\brid(?:": "|=\[?')([^"']{1,256})""")
_NOT_A_CUSTOMERS = re.compile(r"""rid(?:": "|=')HEALTH_CHECK|bootstrap_host\W{1,5}2\.2\.2\.2""")
_REFUSAL = re.compile(r'INFO: .{0,100}"POST [^"]{0,200}" 4\d\d')
# A refusal this soon after a request is taken to be that request's. Stamps are in whole seconds.
_AT_ONCE = timedelta(seconds=1)
_ROLE = re.compile(r"disaggregation_mode'?[=:] ?'(\w+)'")
_ROTATION = re.compile(r"(?:[-_.]\d{4}-?\d\d-?\d\d[-_T\d]*)?(?:\.(?:log|jsonl?|txt|out|gz)\b.*)?$")
_FIGURES = r"'(\w+_tokens|\w+_ts|first_token_latency)': ([\d.]+)"

MARGIN = 6  # tokens; SGLang rejects a prompt from this many under its pool


def is_a_node_log(lines: Iterable[str]) -> bool:
    """Returns whether any of these lines is one that an SGLang node writes.

    A collector may put its own prefix before each line, but not inside a JSON string.
    """
    found = (_OF_A_NODE.search(line[:400]) for line in lines)
    return any(match and '"' not in match.string[: match.start()] for match in found)


def node_name(path: Path) -> str:
    """Returns a name that is the same for each file into which one node's log was rotated."""
    return str(path.with_name(_ROTATION.sub("", path.name, count=1) or path.name))


@dataclass
class Node:
    """What a node says of itself. After a restart it may state another pool."""

    role: str | None = None
    pools: set[int] = field(default_factory=set)
    contexts: set[int] = field(default_factory=set)
    rejected: dict[str, int] = field(default_factory=dict)  # for a request's id, its length
    unfinished: set[str] = field(default_factory=set)  # the ids of those received, until they end
    _latest: tuple[str, datetime] | None = None  # the id of the last one received, and when

    def requests_in(self, lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
        """Yields each finished request with its line's number, and notes what else the node says.

        A request whose line is cut off or malformed is yielded as a string, and not as a dict.
        """
        for number, line in enumerate(lines, 1):
            # A line may hold a whole prompt, so most patterns are tried only on its beginning.
            if not (match := _MESSAGE.search(line[:800])):
                if "meta_info" in line:  # a finished request that has lost its beginning
                    yield number, line
                continue
            stamp, message = match.groups()
            if message.startswith("Receive: ") or '"request.received' in message[:100]:
                self._note_its_start(stamp, line)
            elif _REFUSAL.match(message):
                self._note_a_refusal(stamp)
            elif message.startswith("{"):
                yield number, decoded(line[match.start(2) :])
            elif message.startswith("Finish: "):
                yield number, _as_an_event(stamp, line)
            elif message.startswith("server_args="):
                self.role = role[1] if (role := _ROLE.search(line)) else None
            elif pool := _POOL.match(message):
                self.pools.add(int(pool[1]))
                self.contexts.add(int(pool[2]))
            elif rejection := _REJECTION.match(message):
                self.rejected[rejection[3]] = int(rejection[1])
                self.pools.add(int(rejection[2]) + MARGIN)

    def _note_a_refusal(self, stamp: str) -> None:
        """Takes the last request that was received as ended, if this 4xx came right after it.

        The web server's line has no id. A node refuses a request as soon as it has it.
        """
        if self._latest and datetime.fromisoformat(stamp) - self._latest[1] <= _AT_ONCE:
            self.unfinished.discard(self._latest[0])

    def _note_its_start(self, stamp: str, line: str) -> None:
        """Notes a customer's request as unfinished, until a later line ends it."""
        found = _ID.search(line)
        if found and not _NOT_A_CUSTOMERS.search(line):
            self.unfinished.add(found[1])
            self._latest = found[1], datetime.fromisoformat(stamp)


def _as_an_event(stamp: str, line: str) -> dict[str, Any] | str:
    """Returns a "Finish:" line as the JSON format's event, or as it is if it was cut off.

    A prompt comes before these fields, so the last match is the real one.
    """

    def last(pattern: str, part: str) -> str | None:
        return next(reversed(re.findall(pattern, part)), None)

    sent, found, meta = line.rpartition("'meta_info': ")
    if not found or not meta.rstrip().endswith("}"):
        return line
    finish = {"type": last(r"'finish_reason': \{'type': '(\w+)'", meta)}
    return {
        "event": "request.finished",
        "timestamp": stamp,
        "obj": {
            "bootstrap_room": last(r"bootstrap_room=\[?(\d+)", sent),
            "bootstrap_host": last(r"bootstrap_host=\[?'([^']*)'", sent),
            "stream": last(r"\bstream=(\w+)", sent) == "True",
        },
        "out": {
            "meta_info": dict(re.findall(_FIGURES, meta))
            | {
                "id": last(r"'id': '([^']*)'", meta),
                "finish_reason": finish | ({"length": 0} if "'length': 0}" in meta else {}),
            }
        },
    }
