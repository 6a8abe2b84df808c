"""What a run, a flag or a node's log says of the fault: the lengths that it struck, and where."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from canary.auditing.node_log import MARGIN
from canary.auditing.options import AuditOptions
from canary.auditing.source import Source
from canary.common import caps

# Others' data in the answers; wrong answers, which may hold it; or only cut prompts and no answers.
Harm = Literal["leak", "wrong", "loss"]

_NO_END = 10**4 * caps.PROMPT_TOKENS
_NODES_LOG = "the pool in the node's log"


@dataclass(frozen=True)
class Window:
    """Every length from `first` to `last` is faulty. The gaps beside them were not tested."""

    gap_from: int
    first: int
    last: int
    gap_to: int
    source: str

    @property
    def is_a_nodes(self) -> bool:
        return self.source == _NODES_LOG

    @property
    def has_an_end(self) -> bool:
        return self.last < _NO_END

    def __str__(self) -> str:
        if self.first > self.last:
            return f"none, since the pool holds the context (from {self.source})"
        end = f"to {self.last:,} tokens" if self.has_an_end else "tokens and over"
        return f"{self.first:,} {end}, from {self.source}"


@dataclass(frozen=True)
class Fault:
    window: Window | None = None
    context: int | None = None
    decode_pool: int | None = None
    model: str | None = None
    sound_replicas: Sequence[str] = ()
    faulty_replicas: Sequence[str] = ()
    own_requests: Sequence[str] = field(default=(), repr=False)  # the ids of a run's probes
    harm: Harm = "leak"
    strikes_at_any_length: bool = False  # the run found a fault in traffic, which no window holds


def fault_of(options: AuditOptions) -> Fault:
    """As far as the options tell."""
    if options.run:
        return _from_run(options)
    window = _over(options.pool, options.context, "--pool") if options.pool else None
    return Fault(window, options.context, options.decode_pool)


def with_what_nodes_say(fault: Fault, sources: Sequence[Source]) -> Fault:
    nodes = [source.node for source in sources]
    context = fault.context or max((n for node in nodes for n in node.contexts), default=None)
    pools = [n for node in nodes if node.role != "decode" for n in node.pools]
    decode_pools = [n for node in nodes if node.role != "prefill" for n in node.pools if node.role]
    window = _over(min(pools), context, _NODES_LOG) if pools else None
    decode_pool = fault.decode_pool or max(decode_pools, default=None)
    return replace(fault, window=fault.window or window, context=context, decode_pool=decode_pool)


def _over(pool: int, context: int | None, source: str) -> Window:
    """An answer to a prompt over the context is as doubtful as one just under the pool."""
    return Window(pool - MARGIN, pool + 1, context or _NO_END, _NO_END, source)


def _from_run(options: AuditOptions) -> Fault:
    from canary.judge.limits import was_truncated
    from canary.model import store
    from canary.report.judged import Judged

    assert options.run
    run = Judged.of(options.run, store.read(options.run))
    verdict, window = run.verdict, None
    if verdict.window:
        first, last = verdict.window
        sound = [row.tokens for row in verdict.coverage if row.tokens and row.status == "sound"]
        read = {answer.tokens for answer in run.judge.run.probes if answer.reading == "read"}
        # A length that the scan saw refused clears nothing: the log's request was answered.
        read_above = min((n for n in sound if n > last and n in read), default=_NO_END)
        # In a fleet, the edge may be that of a sound replica.
        is_a_fleet = len(verdict.replicas) > 1
        sound_to = verdict.safe_tokens if is_a_fleet else verdict.safe_tokens or verdict.edge
        window = Window((sound_to or 0) + 1, first, last, read_above - 1, "the run")
        pools = (each.tokens for each in verdict.limits if each.limit == "pool" and each.confirmed)
        pool, context = min(pools, default=_NO_END), options.context or verdict.context
        if pool < first and read_above == _NO_END:
            # The fault begins where the pool ends, so it is the pool's, at any length over it.
            window = _over(pool, context and max(context, last), "the pool that the run confirmed")
    decode_pools = (limit.tokens for limit in verdict.limits if limit.role == "decode")
    responses = (seen.response for seen in run.history.observations.values())
    faulty_answers = run.judge.faulty_answers
    are_lost = (
        seen.reading == "empty" or was_truncated(run.judge.run, seen) for seen in faulty_answers
    )
    return Fault(
        window,
        options.context or verdict.context,
        options.decode_pool or max(decode_pools, default=None),
        verdict.model,
        [replica.name for replica in verdict.replicas if replica.status == "sound"],
        [replica.name for replica in verdict.replicas if replica.status == "faulty"],
        sorted({response.provider_id for response in responses if response.provider_id}),
        harm="leak" if run.leaks or not faulty_answers else "loss" if all(are_lost) else "wrong",
        strikes_at_any_length=bool(faulty_answers) and not window,
    )
