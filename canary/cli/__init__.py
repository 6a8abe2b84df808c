"""The command line. Commands import what they need when they run, so that --help is instant."""

import gc
import signal
import sys
from collections import Counter
from typing import Any

import typer
from typer.core import TyperCommand

from canary.cli import audit, engine, offline, preflight, report, scan, watch
from canary.cli.flags import GROUPS
from canary.cli.output import guard_streams, why_output_was_lost
from canary.common.errors import UsageError
from canary.common.text import counted, printable

_MOST_UNGROUPED = 20  # arguments and options of one command


class _Command(TyperCommand):
    """Refuses an option that is given twice, where the first would be dropped.

    It refuses stray arguments too, without showing them: an unquoted header spills its key.
    """

    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parses as usual, but raises UsageError for a repeated option or a stray argument."""
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option, times in Counter(given).items():
            is_a_switch = getattr(option, "is_flag", False) and not option.secondary_opts
            if times > 1 and not option.multiple and not is_a_switch:
                names = " or ".join([option.opts[0], *option.secondary_opts])
                raise UsageError(f"{names} was given {times} times; give it once")
        if stray := super().parse_args(ctx, args):
            raise UsageError(
                f"{counted(len(stray), 'argument')} too many; put quotes around a value that has "
                "spaces, as in --header 'Name: value'"
            )
        return []

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Lists the options of a long command in groups, with those that matter most first."""
        if len(self.params) <= _MOST_UNGROUPED:
            super().format_options(ctx, formatter)
            return
        records = {each.name: each.get_help_record(ctx) for each in self.get_params(ctx)}
        for title, names in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([records[name] for name in names if name in records])


app = typer.Typer(
    help="Find out from outside whether an LLM engine mixes up its tenants' data.",
    epilog="Exit codes: 0 clean, 3 leak, 4 suspect, 5 inconclusive; 2 bad usage, 1 a crash.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they would show local variables, and keys with them
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

for command in (
    engine.demo,
    scan.scan,
    preflight.preflight,
    scan.verify,
    report.report,
    offline.repro,
    offline.explain,
    watch.watch,
    audit.audit,
    offline.probes,
    offline.checks,
    engine.engine,
):
    app.command(cls=_Command)(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"canary {version('tenant-canary')}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_show_version, help="Show it."),
) -> None:
    """Declares the options that come before any command."""


def _interrupt(*_: object) -> None:
    """Handles a signal as Ctrl-C is handled."""
    signal.raise_signal(signal.SIGINT)


def _interrupt_once(number: int, _: object) -> None:
    """Interrupts the run, and ignores this signal from then on.

    A terminal and its shell each send one, and a second interruption would end the tidying.
    """
    signal.signal(number, signal.SIG_IGN)
    _interrupt()


def main() -> None:
    """Runs the command. Bad input, or a plugin's mistake, gives one line and exit code 2."""
    # A supervisor's SIGTERM ends a run as tidily as Ctrl-C does.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _interrupt)
    # So does the closing of its terminal, unless it was started under nohup.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _interrupt_once)
    guard_streams()
    # httpx imports its own command line if it can, which takes click, pygments and most of rich.
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
    try:
        app(prog_name="canary")
    except UsageError as error:
        print(f"canary: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except Exception as error:
        from canary.common import plugins

        if not (mistake := plugins.mistake_behind(error)):
            raise
        print(f"canary: {mistake}", file=sys.stderr)
        sys.exit(2)
    finally:
        if cause := why_output_was_lost():
            print(f"canary: the output could not be written: {cause}", file=sys.stderr)
        gc.freeze()  # collecting garbage on the way out takes a tenth of a short run's CPU
