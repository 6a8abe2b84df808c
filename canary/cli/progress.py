"""Shows how far a run has come: a bar on a terminal, and a line for each step elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from canary import registry
from canary.cli.output import emit
from canary.model.events import Covered, Event, Request, StepStart, Wait
from canary.planning.plan import Plan

_SECONDS_A_LINE = 30
_ENOUGH_TO_TELL = 0.03  # the share of a plan that shows its pace
_NEARLY_DONE = 0.95  # of a step that takes more than its usual tokens

OnEvent = Callable[[Event], None]


@contextmanager
def progress(plan: Plan, heading: str) -> Iterator[OnEvent]:
    if sys.stderr.isatty():
        with _bar(plan, heading) as on_event:
            yield on_event
    else:
        yield _lines(heading, lambda line: emit(line, err=True), has_a_bar=False)


def _lines(heading: str, say: Callable[[str], None], *, has_a_bar: bool) -> OnEvent:
    begun, sent, said_at = 0, 0, time.monotonic()

    def on_event(event: Event) -> None:
        nonlocal begun, sent, said_at
        match event:
            case Request():
                sent += event.tokens
            case StepStart():
                # Nothing is said during calibration: it would only bury the cause of a failure.
                if (begun := begun + 1) == 2:
                    say(heading)
                if begun > 1 and not has_a_bar:
                    say(f"{registry.shown(event.kind)}...")
            case Wait():
                cause = f"the limit on {event.limit}" if event.limit else "a busy engine"
                say(f"waiting {event.seconds:.0f} s for {cause}...")
            case Covered() if not has_a_bar and time.monotonic() > said_at + _SECONDS_A_LINE:
                said_at = time.monotonic()
                say(f"{sent:,} tokens sent, and {event.shares} met...")

    return on_event


def time_left(plan: Plan, steps_done: float, elapsed: float) -> str:
    """Returns the time that the rest of the plan takes, at the pace so far.

    Requests take most of the time on a small engine, and tokens on a large one. So each counts for
    half, unless a rate limit sets the pace.
    """
    if not plan.usual_cost:
        return ""
    by_requests = _share_done(plan.usual.requests_by_step, steps_done)
    by_tokens = _share_done(plan.usual.steps, steps_done)
    share = by_requests if plan.options.rpm else (by_requests + by_tokens) / 2
    if share < _ENOUGH_TO_TELL:
        return ""
    seconds = elapsed * (1 - share) / share
    return f"about {seconds / 60:.0f} min left" if seconds >= 90 else f"about {seconds:.0f} s left"


def _share_done(by_step: Sequence[int], steps_done: float) -> float:
    whole = int(steps_done)
    return (sum(by_step[:whole]) + by_step[whole] * (steps_done - whole)) / max(1, sum(by_step))


@contextmanager
def _bar(plan: Plan, heading: str) -> Iterator[OnEvent]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True, markup=False, highlight=False, force_terminal=True)
    bar = Progress(
        TextColumn("{task.description:<14}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[sent]}{task.fields[covered]}"),
        TimeElapsedColumn(),
        TextColumn("{task.fields[left]}"),
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )
    usual = plan.usual.steps
    task = bar.add_task("starting", total=len(usual), sent="", covered="", left="")
    announce = _lines(heading, lambda line: console.print(line, style="dim"), has_a_bar=True)
    step = in_step = sent = 0
    began = time.monotonic()

    def on_event(event: Event) -> None:
        nonlocal step, in_step, sent
        announce(event)
        match event:
            case StepStart():
                if event.step <= len(usual):  # any other is a follow-up, which was not planned
                    step, in_step = event.step - 1, 0
                bar.update(task, description=registry.shown(event.kind), completed=step, covered="")
            case Covered():
                bar.update(task, covered=f", {event.shares}")
            case Request():
                in_step, sent = in_step + event.tokens, sent + event.tokens
                done = step + min(_NEARLY_DONE, in_step / max(1, usual[step]))
                bar.update(task, completed=done, sent=f"request {event.id:,}, {sent:,} tokens")
                bar.update(task, left=time_left(plan, done, time.monotonic() - began))

    with bar:
        yield on_event
