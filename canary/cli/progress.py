"""Shows how far a run has come: a bar on a terminal, and a line for each step elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from canary import registry
from canary.cli.output import emit
from canary.model.events import Covered, Event, Request, StepStart, Wait
from canary.planning.plan import Plan

_SECONDS_A_LINE = 30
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
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )
    usual = plan.usual.steps
    task = bar.add_task("starting", total=len(usual), sent="", covered="")
    announce = _lines(heading, lambda line: console.print(line, style="dim"), has_a_bar=True)
    step = in_step = sent = 0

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

    with bar:
        yield on_event
