"""Shorthand for setting up a watch and running it."""

import asyncio
import json
import re
from datetime import datetime
from itertools import groupby
from pathlib import Path

from canary.watch.config import load_config
from canary.watch.schedule import Schedule
from support.engines import cli
from support.mock import over


def configure(*targets, defaults=None, **top):
    """The short checks are off unless a target asks for them, since they are most of a pass."""

    def lines(table):
        return "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())

    tables = (
        {"name": "glm", "daily_budget": "1M", "short_checks": 0} | target for target in targets
    )
    head = lines(top) + (f"[defaults]\n{lines(defaults)}" if defaults else "")
    Path("watch.toml").write_text(head + "".join(f"[[target]]\n{lines(t)}" for t in tables))
    return Path("watch.toml")


def once():
    """One pass by a new watch, which knows only what is on disk."""
    schedule = Schedule(load_config(Path("watch.toml")))
    asyncio.run(schedule.once())
    return schedule.watchers[0].state


def status(*flags):
    return cli("watch", "watch.toml", "--status", *flags, check=True).stdout


def table():
    """Each row of --status: its target, and its state."""
    rows = status().split("\n\n")[1].splitlines()[1:]
    return {cells[0]: cells[2] for cells in (re.split(" {2,}", row) for row in rows)}


def states_sent(webhook):
    """A later message about the same state only adds to what is known."""
    return [state for state, _ in groupby(call.body["state"] for call in webhook.calls)]


def runs():
    return sorted(Path("watch-state/glm/runs").glob("[!.]*"), key=_start_of)


def _start_of(run):
    """A run's name gives only the second."""
    with (run / "history.jsonl").open() as history:
        return datetime.fromisoformat(json.loads(next(history))["at"])


def switchable(mock, **settings):
    """Over 1,024 tokens it does what `server.mode` says."""
    modes = {
        "sound": lambda call: call.reply(400, {"error": "prompt is too long"}),
        "suspect": lambda call: call.say("Somebody's private letter."),
        "leak": lambda call: call.say(next(c.canary for c in call.server.calls if c.tokens > 400)),
    }
    server = mock(over(1024, lambda call: modes[call.server.mode](call)), **settings)
    server.mode = "sound"
    return server
