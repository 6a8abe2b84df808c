"""Warns of an engine that hangs or fails on long prompts, or refuses some that should fit."""

from collections.abc import Iterator

from canary.judge import limits
from canary.judge.judge import Judge
from canary.judge.logic import Monitor
from canary.model.finding import Code, Finding
from canary.model.observation import lengths_of

_DRAFT_TOKENS = 64  # speculative decoding keeps up to so many of a limit back
_SURELY_FITS = 0.9  # of a length that should fit, where lengths are only estimates

UNCLEAN_REFUSAL = Code(
    "unclean-refusal",
    title="Long prompts hang or fail, and are not refused",
    means="Prompts hang or get a 5xx from a known limit on, while one just under it is served.",
    cause="A refusal is lost between nodes, as in SGLang 0.5.22 behind sglang-router.",
    next_step="Refuse such prompts at the gateway, or make the pool hold the context: hanging "
    "requests slow down healthy ones.",
    severity="warning",
)
CONTEXT_NOT_SERVED = Code(
    "context-not-served",
    title="The advertised context is not served",
    means="A prompt that the context should hold, with 64 tokens to spare, is refused.",
    cause="The pool is smaller than the context.",
    next_step="Make the pool hold the context, or advertise a smaller one.",
    severity="warning",
)


class Refusals(Monitor):
    """How the engine turns away the prompts that it cannot hold."""

    codes = (UNCLEAN_REFUSAL, CONTEXT_NOT_SERVED)

    def review(self, judge: Judge) -> Iterator[Finding]:
        yield from self._unclean_refusals()
        yield from self._refusals_within_the_context()

    def _unclean_refusals(self) -> Iterator[Finding]:
        """Yields a warning if prompts over a known limit hang or fail, and are not refused."""
        if limit := limits.explaining_failures(self.run):
            failed = limits.failures(self.run)
            what = "hung" if failed[0].reading == "hung" else "failed"
            yield UNCLEAN_REFUSAL.finding(
                f"Over the limit of {limit:,} tokens, prompts {what} instead of being refused "
                f"(at {lengths_of(failed)}), while one just under it was served.",
                failed,
            )

    def _refusals_within_the_context(self) -> Iterator[Finding]:
        """Yields a warning if a prompt was refused that the context should surely hold."""
        run = self.run
        if not (context := run.context):
            return
        fits = limits.under(run, context) * (_SURELY_FITS if run.inexact else 1) - _DRAFT_TOKENS
        if refused := [t for t in run.length_trials if t.reading == "refused" and t.tokens <= fits]:
            yield CONTEXT_NOT_SERVED.finding(
                f"A prompt of {min(trial.tokens for trial in refused):,} tokens was refused, "
                f"although the context is {context:,}.",
                refused,
            )
