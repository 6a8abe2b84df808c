"""`canary engine` and `canary demo`."""

import textwrap
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from canary.cli.flags import Out
from canary.common.errors import UsageError
from canary.engine.config import FAULTS, HABITS, REPAIRS, Config

_INCIDENT = Config()


def _names(known: dict[str, str]) -> Any:
    """Returns an option whose help lists these names. The backspace keeps it from being wrapped."""
    lines = (
        textwrap.fill(f"{name}: {what}", 70, subsequent_indent="  ") for name, what in known.items()
    )
    return Option(metavar="NAME", help="\b\n" + "\n".join(lines))


def engine(
    fault: Annotated[list[str] | None, _names(FAULTS)] = None,
    rate: Annotated[
        float, Option(min=0, max=1, metavar="SHARE", help="How often a fault takes its chance.")
    ] = 1,
    repair: Annotated[list[str] | None, _names(REPAIRS)] = None,
    habit: Annotated[list[str] | None, _names(HABITS)] = None,
    pool: Annotated[str, Option(metavar="TOKENS", help="Prefill's pool.")] = str(_INCIDENT.pool),
    context: Annotated[str, Option(metavar="TOKENS")] = str(_INCIDENT.context),
    decode_pool: Annotated[
        str | None, Option(metavar="TOKENS", help="[default: 1.14 times the context]")
    ] = None,
    replicas: Annotated[
        int, Option(min=1, max=64, metavar="N", help="Only the first is faulty.")
    ] = 1,
    other_pool: Annotated[
        str | None, Option(metavar="TOKENS", help="Prefill's pool in all replicas but the first.")
    ] = None,
    replica_header: Annotated[
        str | None, Option(metavar="NAME", help="A header that names the replica.")
    ] = None,
    customers: Annotated[int, Option(min=0, max=64, metavar="N", help="Background customers.")] = 0,
    prefill_seconds: Annotated[
        float, Option(min=0, metavar="SECONDS", help="For a full pool.")
    ] = 2,
    seed: int | None = None,
    host: str = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 picks a free one.")] = 8000,
) -> None:
    """Serve a simulated engine, with faults to switch on."""
    from canary.engine.server import serving

    tokens = _size("--context", context)
    config = Config(
        pool=_size("--pool", pool),
        context=tokens,
        decode_pool=_size(
            "--decode-pool", decode_pool or tokens * _INCIDENT.decode_pool // _INCIDENT.context
        ),
        faults=_chosen("fault", fault, FAULTS),
        fault_rate=rate,
        repairs=_chosen("repair", repair, REPAIRS),
        habits=_chosen("habit", habit, HABITS),
        replicas=replicas,
        other_pool=_size("--other-pool", other_pool) if other_pool else None,
        replica_header=replica_header,
        customers=customers,
        prefill_seconds=prefill_seconds,
        seed=seed,
    )
    try:
        with serving(config, host, port) as server, suppress(KeyboardInterrupt):
            print(f"A simulated engine is at {server.url} ({_described(config)})", flush=True)
            threading.Event().wait()
    except OSError as error:
        remedy = "stop what is listening there, or try --port"
        raise UsageError(f"cannot listen on {host}:{port}: {error.strerror}; {remedy}") from None


def _described(config: Config) -> str:
    """Returns an engine's size, its faults and any repairs, in words."""
    faults = ", ".join(sorted(config.faults)) or "none"
    said = f"pool {config.pool:,}, context {config.context:,}, faults: {faults}"
    return f"{said}; repairs: {', '.join(sorted(config.repairs))}" if config.repairs else said


def _size(flag: str, value: object) -> int:
    """Returns a flag's value in tokens, as in 681k."""
    from canary.config.units import parse_tokens

    try:
        return parse_tokens(value)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None


def _chosen(noun: str, names: list[str] | None, known: dict[str, str]) -> frozenset[str]:
    """Returns the names that were given. Raises UsageError for one that is not known."""
    from canary.common.text import nearest

    for name in names or ():
        if name not in known:
            raise UsageError(f"unknown {noun} {name!r}; {nearest(name, known)}")
    return frozenset(names or ())


def demo(out: Out = None) -> None:
    """Catch the incident on a simulated engine, offline."""
    import os

    from canary.cli.attended import with_progress
    from canary.cli.output import show
    from canary.common.loops import wait_for
    from canary.config.options import Options
    from canary.engine.server import serving
    from canary.report import terminal
    from canary.scanning.planning.plan import make_plan
    from canary.scanning.runner import new_run_name

    # The demo's engine is on loopback and wants no key, whatever this shell is set up for.
    os.environ["no_proxy"] = "*"
    os.environ.pop("CANARY_API_KEY", None)
    folder, fault = out or Path("reports", f"{new_run_name()}-demo"), frozenset({"stale-pages"})
    print(f"A simulation of the incident: pool {_INCIDENT.pool:,}, context {_INCIDENT.context:,}.")
    print("To be quick, it is scanned with --probe overflow: the default without its short checks.")
    for name, repairs, expected in (
        ("faulty", frozenset[str](), "leak"),
        ("repaired", frozenset({"drop-rejected"}), "clean"),
    ):
        print(f"\n== The {name} engine ==\n", flush=True)
        config = Config(faults=fault, repairs=repairs, prefill_seconds=0.3, token_seconds=0.001)
        with serving(config) as server:
            plan = wait_for(make_plan(server.url, Options(probe="overflow")))
            run = with_progress(plan, folder / name)
        show(terminal.screen(run))
        if run.verdict.verdict != expected:
            raise typer.Exit(5 if run.history.interrupted else 1)
    print(f"\nBoth came out as they should. Open {folder / 'faulty' / 'report.html'}")
