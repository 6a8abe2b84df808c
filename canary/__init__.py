"""A black-box detector of cross-tenant leaks in LLM inference engines.

The names in `__all__` are the public API. Everything else may change.
"""

from typing import TYPE_CHECKING

from canary.errors import UsageError

if TYPE_CHECKING:
    from canary.api import load, scan, verify
    from canary.run import Run

__all__ = ["Run", "UsageError", "load", "scan", "verify"]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that `canary --help` and pytest's start-up stay instant.
    if name in __all__:
        from canary import api

        return getattr(api, name)
    raise AttributeError(f"module 'canary' has no attribute {name!r}")
