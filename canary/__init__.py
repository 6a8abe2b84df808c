"""A black-box detector of cross-tenant leaks in LLM inference engines.

The names in `__all__` are the public API. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from canary.errors import UsageError

if TYPE_CHECKING:
    from canary.api import load, scan, verify
    from canary.auditing.api import Audit, audit
    from canary.run import Run

__all__ = ["Audit", "Run", "UsageError", "audit", "load", "scan", "verify"]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that `canary --help` and pytest's start-up stay instant.
    if name in __all__:
        module = "canary.auditing.api" if name in ("Audit", "audit") else "canary.api"
        return getattr(import_module(module), name)
    raise AttributeError(f"module 'canary' has no attribute {name!r}")
