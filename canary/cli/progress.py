"""Shows how far a run has come: a bar on a terminal, and a line for each step elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from canary import registry
from canary.cli.output import emit
from canary.model.events import Covered, Event, Request, StepStart, Wait
from canary.planning.plan import Plan

_SECONDS_A_LINE = 30
_NEARLY_DONE = 0.95  # of a step that takes more than its usual tokens


@contextmanager
def progress(plan: Plan, heading: str) -> Iterator[Callable[[Event], None]]:
    console = Console(
        stderr=True, markup=False, highlight=False, force_terminal=sys.stderr.isatty()
    )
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
    begun = step = in_step = sent = 0
    said_at = time.monotonic()

    def say(line: str) -> None:
        console.print(line, style="dim") if console.is_terminal else emit(line, err=True)

    def on_event(event: Event) -> None:
        nonlocal begun, step, in_step, sent, said_at
        if isinstance(event, StepStart):
            begun += 1
            if event.step <= len(usual):  # any other is a follow-up, which was not planned
                step, in_step = event.step - 1, 0
            bar.update(task, description=registry.shown(event.kind), completed=step, covered="")
            # Nothing is said until calibration is over: it would only bury the cause of a failure.
            if begun == 2:
                say(heading)
            if begun > 1 and not console.is_terminal:
                say(f"{registry.shown(event.kind)}...")
        elif isinstance(event, Wait):
            cause = f"the limit on {event.limit}" if event.limit else "a busy engine"
            say(f"waiting {event.seconds:.0f} s for {cause}...")
        elif isinstance(event, Covered):
            bar.update(task, covered=f", {event.shares}")
            if not console.is_terminal and time.monotonic() > said_at + _SECONDS_A_LINE:
                said_at = time.monotonic()
                say(f"{sent:,} tokens sent, and {event.shares} met...")
        elif isinstance(event, Request):
            in_step, sent = in_step + event.tokens, sent + event.tokens
            done = step + min(_NEARLY_DONE, in_step / max(1, usual[step]))
            bar.update(task, completed=done, sent=f"request {event.id:,}, {sent:,} tokens")

    if console.is_terminal:
        with bar:
            yield on_event
    else:
        yield on_event
