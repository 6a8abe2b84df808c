"""A target with a pattern for its model: one watcher for each model that the URL lists."""

from canary.client.discovery import Discovery, discover
from canary.client.endpoint import Endpoint
from canary.common.errors import UsageError
from canary.scanning.planning.models import matching, why_some_are_missed
from canary.watch.config import Config, Target
from canary.watch.recorder import Recorder
from canary.watch.status import is_itself_shown, is_shown
from canary.watch.store import StateStore
from canary.watch.watcher import Watcher


class ModelList:
    """Keeps a watcher for each model that has ever matched, and one for the list itself."""

    def __init__(
        self, config: Config, states: StateStore, target: Target, recorder: Recorder | None = None
    ) -> None:
        self.target = target
        self._config = config
        self._states = states
        self._recorder = recorder
        # It sends no prompt. Its state holds the list, and its alert says when that is lacking.
        self.own = Watcher(config, states, target, recorder)
        self.watchers: dict[str, Watcher] = {}
        for model in self.own.state.models:
            self._add(model)
        self.own.budget.sharers = [w for model, w in self.watchers.items() if self.lists(model)]

    def _add(self, model: str) -> None:
        """Makes a watcher for a model, which shares the target's budget."""
        target = self.target.for_model(model)
        self.watchers[model] = Watcher(
            self._config, self._states, target, self._recorder, self.own.budget
        )

    def watchers_of(self, found: Discovery) -> dict[str, Watcher]:
        """Returns a watcher for each model in `found` that matches the pattern, making new ones.

        Those models then share the budget. One that is listed for embeddings or rerank gets that
        API, unless the config names one or it has a finding. Raises UsageError if no model matches.
        """
        target = self.target
        listed = matching(Endpoint(target.url, target), found, target.skip_models)
        for model in listed:
            if model not in self.watchers:
                self._add(model)
            state = self.watchers[model].state
            if not target.dialect and not state.findings:
                state.dialect = found.scoring.get(model, state.dialect)
        self.own.budget.sharers = [self.watchers[model] for model in listed]
        return {model: self.watchers[model] for model in listed}

    @property
    def shown(self) -> list[Watcher]:
        """The watchers that have a place in the status and the metrics."""
        listing = self.own.state
        by_model = list(self.watchers.items())  # a copy, since the server's thread reads it too
        watchers = [each for model, each in by_model if is_shown(model, each.state, listing)]
        return [self.own, *watchers] if is_itself_shown(listing) else watchers

    def lists(self, model: str) -> bool:
        """Returns whether the model was in the latest list."""
        return self.own.state.models.get(model, False)

    async def refresh(self) -> None:
        """Asks the URL for its models again, and notes which have come and gone.

        If that fails, the last list stands, and the pattern's own state turns inconclusive. It
        turns so too if the list is known to be incomplete.
        """
        own = self.own
        endpoint = Endpoint(self.target.url, self.target)
        try:
            found = await discover(endpoint, self.target.timeout)
            models = self.watchers_of(found)
        except UsageError as error:
            own.note_trouble(f"Its models could not be listed: {error}.")
            return
        self._record_removals(models)
        if own.state.findings and own.state.model in models:
            # It named this one model before it was given a pattern.
            self.watchers[own.state.model].take_over(self.target.name, own.state)
        listed = {model: model in models for model in self.watchers}
        has_changed = listed != own.state.models
        own.state.models = listed
        if missed := why_some_are_missed(endpoint, found, self.target.skip_models):
            own.note_trouble(f"Some of its models are not watched: {missed}.")
        elif not own.is_damaged and (has_changed or own.state.outcome != "clean"):
            own.note_listing(f"It lists {len(models):,} of the models to watch.")

    def _record_removals(self, still_listed: dict[str, Watcher]) -> None:
        """Adds a row to the ledger for each model that has just left the list."""
        for model, watcher in self.watchers.items():
            if self.lists(model) and model not in still_listed:
                watcher.record("removal", "Its model is no longer listed.")
                watcher.save()
