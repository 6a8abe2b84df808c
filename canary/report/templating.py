"""Loads the templates. Each format says how a value is made harmless in it."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jinja2

from canary.common.text import percent, seconds
from canary.judge import installed
from canary.report import details


def fill(name: str, escape: Callable[[Any], Any] | None, **values: Any) -> str:
    """Returns a template filled with these values. `escape` is applied to all that it prints."""
    return _template(name, escape).render(values)


@cache
def _template(name: str, escape: Callable[[Any], Any] | None) -> jinja2.Template:
    """Returns a compiled template, with the filters that all templates share."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("canary.report"),
        autoescape=name.endswith(".html"),
        finalize=escape,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "number": "{:,}".format,
        "seconds": seconds,
        "percent": percent,
        "utc": "{:%Y-%m-%d %H:%M:%S} UTC".format,
        "party": details.party,
        "scope": details.scope_of,
        "shown": installed.shown,
        "status": details.status,
        "condensed": details.condensed,
        "outcomes": details.outcomes,
    }
    return environment.get_template(name)
