"""Where a sweep's models come from: one URL with a pattern, or the targets of a watch's config."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from canary.common.errors import UsageError
from canary.common.text import nearest
from canary.config.options import Options
from canary.config.reading import validate
from canary.watch.config import Target, load_config

CAPS = ("budget", "max_cost")  # on the command line, these options are for all models together


@dataclass(frozen=True)
class Source:
    """A URL, with one model or a pattern of them."""

    url: str
    options: Options  # for each of its models; `model` may be a pattern
    target: str | None = None  # its name in a config
    skip_models: tuple[str, ...] = ()
    daily_budget: int | None = None  # for all its models together


def sources_in(
    path: Path, chosen: Sequence[str], flags: dict[str, Any], skip_models: Sequence[str]
) -> list[Source]:
    """Returns the config's targets, or those that are `chosen`. A flag wins over their keys."""
    if "model" in flags:
        raise UsageError("a config names its own models; pick some of its targets with --target")
    targets = {target.name: target for target in load_config(path, to_connect=False).targets}
    for name in chosen:
        if name not in targets:
            raise UsageError(f"{path} has no target {name!r}; {nearest(name, targets)}")
    return [
        _source(targets[name], flags, skip_models, f"{path}, target {name!r}")
        for name in dict.fromkeys(chosen or targets)
    ]


def _source(
    target: Target, flags: dict[str, Any], skip_models: Sequence[str], where: str
) -> Source:
    """Returns a config's target as a source of models, with the flags laid over its keys.

    Either --budget or --max-cost replaces both of its own. `where` begins an error's message.
    """
    keys = target.model_dump(include=target.model_fields_set & Options.model_fields.keys())
    if flags.keys() & set(CAPS):
        keys = {name: value for name, value in keys.items() if name not in CAPS}
    options = validate(Options, keys | flags, where)
    skipped = (*target.skip_models, *skip_models)
    return Source(target.url, options, target.name, skipped, target.daily_budget)
