"""A target with a pattern for its model: one watcher for each model that the URL lists."""

import asyncio

from canary.errors import UsageError
from canary.watch.config import Config, Target
from canary.watch.models import is_itself_shown, is_shown, matching, name_for
from canary.watch.watcher import Watcher
from canary.wire.discovery import discover
from canary.wire.endpoint import Endpoint


class ModelList:
    def __init__(self, config: Config, target: Target) -> None:
        self._config, self.target = config, target
        # It sends no prompt. Its state holds the list, and its alert says when that is lacking.
        self.own = Watcher(config, target)
        self.watchers: dict[str, Watcher] = {}
        self._turn = asyncio.Lock()
        self._sharing_budget = [self.own]  # it may have spent today, while it named one model
        for model in self.own.state.models:
            self._add(model)

    def _add(self, model: str) -> None:
        changes = {"name": name_for(self.target, model), "model": model}
        watcher = Watcher(self._config, self.target.model_copy(update=changes))
        self._sharing_budget.append(watcher)
        watcher.share_budget(self._sharing_budget, self._turn)
        watcher.state.model = model
        self.watchers[model] = watcher

    @property
    def shown(self) -> list[Watcher]:
        listing = self.own.state
        watchers = [w for model, w in [*self.watchers.items()] if is_shown(model, w.state, listing)]
        return [self.own, *watchers] if is_itself_shown(listing) else watchers

    def lists(self, model: str) -> bool:
        return self.own.state.models.get(model, False) and self.own.state.alert != "leak"

    async def refresh(self) -> None:
        """Where the list cannot be had, the models of the last one are still watched."""
        own, endpoint = self.own, Endpoint(self.target.url, self.target)
        try:
            models = matching(self.target, await discover(endpoint, self.target.timeout))
            for model in models:
                if model not in self.watchers:
                    self._add(model)
        except UsageError as error:
            if own.state.alert in ("clean", "unknown"):
                own.conclude("inconclusive", f"Its models could not be listed: {error}.", None)
            return
        listed = {model: model in models for model in self.watchers}
        has_changed, own.state.models = listed != own.state.models, listed
        if own.state.alert in ("leak", "suspect"):
            own.save()  # a finding from before the target had a pattern stays until --resume
        elif has_changed or own.state.alert != "clean":
            own.conclude("clean", f"It lists {len(models):,} of the models to watch.", None)
