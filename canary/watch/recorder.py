"""Keeps a running watch's ledger. No trouble with it stops the watch."""

import logging
from pathlib import Path

from canary.common.errors import UsageError
from canary.watch import entries
from canary.watch.config import Config
from canary.watch.ledger import Damaged, Entry, Ledger
from canary.watch.state import State
from canary.watch.store import load_state

log = logging.getLogger("canary.watch")


class Recorder:
    """Adds rows to the ledger, and begins a new one if it is damaged or gone."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._ledger = Ledger(config.state)
        self._is_checked = False

    def add(self, rows: list[Entry]) -> None:
        """Adds the rows. Raises OSError if they could not be added, and so must wait."""
        try:
            self._add(rows)
        except Damaged as error:
            aside = self._ledger.set_aside()
            log.error("the ledger is damaged (%s); it is kept as %s, and begun anew", error, aside)
            self._add(rows)

    def check_again(self) -> None:
        """Has the whole file checked before the next row, since a reader has met damage."""
        self._is_checked = False

    def _add(self, rows: list[Entry]) -> None:
        """Adds the rows.

        A ledger that is new or unchecked is first checked and brought up to date.
        """
        if not self._is_checked or not self._ledger.exists:
            self._ledger.check()
            self._ledger.add([*rows, *self._catching_up()])
            self._is_checked = True
        elif rows:
            self._ledger.add(rows)

    def _catching_up(self) -> list[Entry]:
        """Returns the rows that bring the ledger up to date with the state folder and the config.

        A target that the ledger lacks gets the rows that can be made from its folder. One that has
        left the config gets a "removal".
        """
        latest = {entry.target: entry for entry in self._ledger.latest_of_each_target()}
        rows: list[Entry] = []
        configured = {target.name for target in self._config.targets}
        for path in self._config.state.glob("*/state.json"):
            if (name := path.parent.name) not in latest:
                target = self._config.target_of(name)
                state = _state_if_readable(path)
                has_left = not target and name not in configured
                if held := entries.held_in(path.parent, state, target.interval if target else None):
                    rows += held
                    latest[name] = held[-1]
                elif has_left and (trouble := entries.of_trouble(name, state)):
                    latest[name] = trouble  # so that it gets its removal, and leaves the reports
        for name, entry in latest.items():
            if not self._config.target_of(name) and entry.event != "removal":
                gone = State(model=entry.model)
                rows.append(entries.of_an_event(name, gone, "removal", "It has left the config."))
        return rows


def _state_if_readable(state_file: Path) -> State:
    """Returns a saved state, or an empty one if it is damaged, so that the runs still give rows."""
    try:
        return load_state(state_file)
    except UsageError:
        return State()
