"""A black-box detector of cross-tenant leaks in LLM inference engines.

The names in `__all__`, here and in `canary.plugin`, are the public API. All else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from canary.common.errors import UsageError

if TYPE_CHECKING:
    from canary.api.asynchronous import scan_async, verify_async
    from canary.api.run import Run
    from canary.api.scans import load, scan, verify
    from canary.auditing.api import Audit, audit

__all__ = [
    "Audit",
    "Run",
    "UsageError",
    "audit",
    "load",
    "scan",
    "scan_async",
    "verify",
    "verify_async",
]

_MODULES = {
    "Audit": "auditing.api",
    "Run": "api.run",
    "audit": "auditing.api",
    "scan_async": "api.asynchronous",
    "verify_async": "api.asynchronous",
}


def __getattr__(name: str) -> object:
    """Imports a public name on first use, so that `canary --help` and pytest start at once."""
    if name in __all__:
        return getattr(import_module(f"canary.{_MODULES.get(name, 'api.scans')}"), name)
    raise AttributeError(f"module 'canary' has no attribute {name!r}")
