"""What a run, a flag or a node's log says of the fault: the lengths that it struck, and where."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from canary.auditing.node_log import MARGIN, Node
from canary.auditing.options import AuditOptions
from canary.auditing.source import Source
from canary.common import caps

if TYPE_CHECKING:
    from canary.report.judged import Judged

# Others' data in the answers; wrong answers, which may hold it; or only cut prompts and no answers.
Harm = Literal["leak", "wrong", "loss"]

_NO_END = 10**4 * caps.PROMPT_TOKENS  # tokens; longer than any prompt, for a window that is open


@dataclass(frozen=True)
class Window:
    """Every length from `first` to `last` is faulty.

    The others from `maybe_from` to `maybe_to` were not tested, and so may be faulty too.
    """

    maybe_from: int
    first: int
    last: int
    maybe_to: int
    source: str  # in words
    is_from_a_node: bool = False  # only a node's log gave the pool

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
    """All that is known of the fault, and of the deployment that had it."""

    window: Window | None = None
    context: int | None = None
    decode_pool: int | None = None
    model: str | None = None
    sound_replicas: Sequence[str] = ()
    faulty_replicas: Sequence[str] = ()
    own_requests: Sequence[str] = field(default=(), repr=False)  # the ids of a run's trials
    harm: Harm = "leak"
    strikes_at_any_length: bool = False  # the run found a fault in traffic, which no window holds


def fault_of(options: AuditOptions) -> Fault:
    """Returns the fault as far as --run, or --pool and the other flags, tell of it."""
    if options.run:
        return _from_run(options)
    window = _over(options.pool, options.context, "--pool") if options.pool else None
    return Fault(window, options.context, options.decode_pool)


def with_what_nodes_say(fault: Fault, sources: Sequence[Source]) -> Fault:
    """Returns the fault, with any window, context or decode pool that only the nodes' logs give."""
    nodes = [source.node for source in sources]
    context = fault.context or max((n for node in nodes for n in node.contexts), default=None)
    return replace(
        fault,
        window=fault.window or _window_of_nodes(nodes, context),
        context=context,
        decode_pool=fault.decode_pool or _decode_pool_of(nodes),
    )


def _window_of_nodes(nodes: list[Node], context: int | None) -> Window | None:
    """Returns the lengths over the smallest pool that a node which reads prompts has stated."""
    pools = [pool for node in nodes if node.role != "decode" for pool in node.pools]
    if not pools:
        return None
    return replace(_over(min(pools), context, "the pool in the node's log"), is_from_a_node=True)


def _decode_pool_of(nodes: list[Node]) -> int | None:
    """Returns the largest pool of the nodes that state a role other than prefill."""
    decoding = (node for node in nodes if node.role and node.role != "prefill")
    return max((pool for node in decoding for pool in node.pools), default=None)


def _over(pool: int, context: int | None, source: str) -> Window:
    """Returns the faulty lengths for a KV cache of `pool` tokens: from just over it to the context.

    The few lengths just under the pool, and all over the context, are marked as untested, so an
    answer there is doubtful. `source` says in words where the pool's size came from.
    """
    return Window(pool - MARGIN, pool + 1, context or _NO_END, _NO_END, source)


def _from_run(options: AuditOptions) -> Fault:
    """Returns the fault that the run of --run has found. Other flags overrule its limits."""
    from canary.model import store
    from canary.report.judged import Judged

    assert options.run
    run = Judged.of(options.run, store.read(options.run))
    verdict = run.verdict
    context = options.context or verdict.context
    window = _window_of_run(run, context)
    decode_pools = (limit.tokens for limit in verdict.limits if limit.role == "decode")
    response_ids = {seen.response.provider_id for seen in run.history.observations.values()}
    return Fault(
        window=window,
        context=context,
        decode_pool=options.decode_pool or max(decode_pools, default=None),
        model=verdict.model,
        sound_replicas=_replicas_that_are("sound", run),
        faulty_replicas=_replicas_that_are("faulty", run),
        own_requests=sorted(filter(None, response_ids)),
        harm=_harm_of(run),
        strikes_at_any_length=bool(run.judge.faulty_answers) and not window,
    )


def _replicas_that_are(status: str, run: "Judged") -> list[str]:
    return [replica.name for replica in run.verdict.replicas if replica.status == status]


def _window_of_run(run: "Judged", context: int | None) -> Window | None:
    """Returns the lengths that a run found faulty, with the untested ones on each side.

    If the fault begins over a confirmed size of the KV cache, and no longer prompt was sound, all
    the lengths from there to the context count as faulty. It is None if the run found no faulty
    length.
    """
    verdict = run.verdict
    if not verdict.window:
        return None
    first, last = verdict.window
    sound_from = _first_sound_length_over(last, run)
    pools = (each.tokens for each in verdict.limits if each.limit == "pool" and each.confirmed)
    pool = min(pools, default=_NO_END)
    if pool < first and sound_from == _NO_END:
        # The fault begins where the pool ends, so it is the pool's, at any length over it.
        return _over(
            pool, max(context, last) if context else None, "the pool that the run confirmed"
        )
    return Window(_sound_up_to(run) + 1, first, last, sound_from - 1, "the run")


def _sound_up_to(run: "Judged") -> int:
    """Returns the length up to which the run found prompts sound, or 0.

    With no safe length, it is the longest prompt that was read, unless there are several replicas.
    """
    verdict = run.verdict
    if verdict.safe_tokens:
        return verdict.safe_tokens
    is_a_fleet = len(verdict.replicas) > 1  # whose edge may be that of a sound replica
    return 0 if is_a_fleet else (verdict.edge or 0)


def _first_sound_length_over(tokens: int, run: "Judged") -> int:
    """Returns the shortest length over `tokens` that the run saw read and sound, or `_NO_END`.

    A length that the scan saw refused clears nothing: the log's request was answered.
    """
    sound = [row.tokens for row in run.verdict.coverage if row.tokens and row.status == "sound"]
    read = {answer.tokens for answer in run.judge.run.length_trials if answer.reading == "read"}
    return min((n for n in sound if n > tokens and n in read), default=_NO_END)


def _harm_of(run: "Judged") -> Harm:
    """Returns what the run's faulty answers did. If it had none, the worst is assumed.

    That is "leak". It is "loss" if each was empty or came from a cut prompt, and else "wrong".
    """
    from canary.judge.limits import was_truncated

    faulty = run.judge.faulty_answers
    if run.leaks or not faulty:
        return "leak"
    are_lost = all(seen.reading == "empty" or was_truncated(run.judge.run, seen) for seen in faulty)
    return "loss" if are_lost else "wrong"
