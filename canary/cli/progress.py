"""Shows how far a run has come: a bar on a terminal, and a line for each step elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING

from canary.cli.output import emit
from canary.common.text import printable
from canary.judge import installed
from canary.model.events import Covered, Event, Request, StepStart, Wait
from canary.scanning.planning.plan import Plan

if TYPE_CHECKING:
    from rich.progress import Progress

_SECONDS_A_LINE = 30  # so that a CI job that is silent for long is not taken for dead
_LONGEST_LABEL = 24  # characters, beside a bar
_ENOUGH_TO_TELL = 0.03  # the share of a plan that shows its pace
_NEARLY_DONE = 0.95  # of a step that takes more than its usual tokens

OnEvent = Callable[[Event], None]


@contextmanager
def progress(plan: Plan, heading: str) -> Iterator[OnEvent]:
    """Gives a function that takes each event of a run, and shows its progress."""
    if sys.stderr.isatty():
        with _bars() as bars, _bar(bars, plan) as move:
            announce = _lines(heading, lambda line: _say(bars, line), has_a_bar=True)

            def on_event(event: Event) -> None:
                announce(event)
                move(event)

            yield on_event
    else:
        yield _lines(heading, lambda line: emit(line, err=True), has_a_bar=False)


@contextmanager
def progress_of_many(
    count: int,
) -> Iterator[Callable[[str, Plan], AbstractContextManager[OnEvent]]]:
    """Gives a function that follows one run: a bar while it lasts, and a line when it ends."""
    ended: set[str] = set()
    with ExitStack() as stack:
        bars = stack.enter_context(_bars()) if sys.stderr.isatty() else None

        @contextmanager
        def follow(label: str, plan: Plan) -> Iterator[OnEvent]:
            """Shows one model's progress while its scan lasts, and then says that it is done."""
            if bars:
                with _bar(bars, plan, f"{printable(label)[:_LONGEST_LABEL]}: ") as on_event:
                    yield on_event
            else:
                yield lambda event: None
            ended.add(label)
            _say(bars, printable(f"{label} is done ({len(ended):,} of {count:,})"))

        yield follow


def _say(bars: "Progress | None", line: str) -> None:
    if bars:
        bars.console.print(line, style="dim")
    else:
        emit(line, err=True)


def _lines(heading: str, say: Callable[[str], None], *, has_a_bar: bool) -> OnEvent:
    """Returns a function that takes a run's events, and has `say` print lines on its progress.

    `heading` comes once calibration is over. If a progress bar is shown too, only waits follow it.
    """
    begun, sent, said_at = 0, 0, time.monotonic()

    def on_event(event: Event) -> None:
        """Prints a line, where one is due, for a step's start, a wait or the coverage."""
        nonlocal begun, sent, said_at
        match event:
            case Request():
                sent += event.tokens
            case StepStart():
                # Nothing is said during calibration: it would only bury the cause of a failure.
                if (begun := begun + 1) == 2:
                    say(heading)
                if begun > 1 and not has_a_bar:
                    say(f"{installed.shown(event.kind)}...")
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
    half, unless a rate limit sets the pace. It is empty while too little is known.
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
    """Returns the share of all that is done after so many steps, the last one perhaps in part."""
    whole = int(steps_done)
    return (sum(by_step[:whole]) + by_step[whole] * (steps_done - whole)) / max(1, sum(by_step))


def _bars() -> "Progress":
    """Returns a display on stderr with no bar in it yet. It is wiped when it ends."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    return Progress(
        TextColumn("{task.description:<14}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[sent]}{task.fields[covered]}"),
        TimeElapsedColumn(),
        TextColumn("{task.fields[left]}"),
        console=Console(stderr=True, markup=False, highlight=False, force_terminal=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )


@contextmanager
def _bar(bars: "Progress", plan: Plan, prefix: str = "") -> Iterator[OnEvent]:
    """Shows one run's progress bar, and gives the function that moves it with each event.

    Within a step, it moves by the tokens sent, as a share of that step's usual cost.
    """
    usual = plan.usual.steps
    task = bars.add_task(f"{prefix}starting", total=len(usual), sent="", covered="", left="")
    step = in_step = sent = 0
    began = time.monotonic()

    def move(event: Event) -> None:
        """Updates the bar with the current step, the tokens sent and the time left."""
        nonlocal step, in_step, sent
        match event:
            case StepStart():
                if event.step <= len(usual):  # any other is a follow-up, which was not planned
                    step, in_step = event.step - 1, 0
                description = prefix + installed.shown(event.kind)
                bars.update(task, description=description, completed=step, covered="")
            case Covered():
                bars.update(task, covered=f", {event.shares}")
            case Request():
                in_step, sent = in_step + event.tokens, sent + event.tokens
                done = step + min(_NEARLY_DONE, in_step / max(1, usual[step]))
                bars.update(task, completed=done, sent=f"request {event.id:,}, {sent:,} tokens")
                bars.update(task, left=time_left(plan, done, time.monotonic() - began))

    yield move
    bars.refresh()
    bars.remove_task(task)
