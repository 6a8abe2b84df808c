"""A target with a pattern for its model: one watcher for each model that the URL lists."""

from canary.errors import UsageError
from canary.watch.config import Config, Target
from canary.watch.models import is_itself_shown, is_shown, matching, name_for
from canary.watch.shelf import Shelf
from canary.watch.watcher import Watcher
from canary.wire.discovery import discover
from canary.wire.endpoint import Endpoint


class ModelList:
    def __init__(self, config: Config, shelf: Shelf, target: Target) -> None:
        self._config, self._shelf, self.target = config, shelf, target
        # It sends no prompt. Its state holds the list, and its alert says when that is lacking.
        self.own = Watcher(config, shelf, target)
        self.watchers: dict[str, Watcher] = {}
        for model in self.own.state.models:
            self._add(model)

    def _add(self, model: str) -> None:
        target = self.target.for_model(name_for(self.target, model), model)
        self.watchers[model] = Watcher(self._config, self._shelf, target, self.own.purse)

    def watchers_of(self, listed: list[str]) -> list[Watcher]:
        for model in listed:
            if model not in self.watchers:
                self._add(model)
        self.own.purse.sharers = len(listed)
        return [self.watchers[model] for model in listed]

    @property
    def shown(self) -> list[Watcher]:
        listing = self.own.state
        watchers = [w for model, w in [*self.watchers.items()] if is_shown(model, w.state, listing)]
        return [self.own, *watchers] if is_itself_shown(listing) else watchers

    def lists(self, model: str) -> bool:
        return self.own.state.models.get(model, False)

    async def refresh(self) -> None:
        """Where the list cannot be had, the models of the last one are still watched."""
        own, endpoint = self.own, Endpoint(self.target.url, self.target)
        try:
            models = matching(self.target, await discover(endpoint, self.target.timeout))
        except UsageError as error:
            own.note_trouble(f"Its models could not be listed: {error}.")
            return
        self.watchers_of(models)
        if own.state.findings and own.state.model in models:
            # It named this one model before it was given a pattern.
            self.watchers[own.state.model].take_over(self.target.name, own.state)
        listed = {model: model in models for model in self.watchers}
        has_changed, own.state.models = listed != own.state.models, listed
        if not own.is_damaged and (has_changed or own.state.outcome != "clean"):
            own.note_listing(f"It lists {len(models):,} of the models to watch.")
