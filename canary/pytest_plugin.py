"""The `canary_scan` fixtures. pytest finds them once canary is installed."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import pytest

import canary

if TYPE_CHECKING:
    from canary.api.run import Run


@pytest.fixture
def canary_scan(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., "Run"]:
    """Scans as `canary.scan` does, and fails the test, with the evidence, unless it is clean."""

    def scan(url: str, **options: Any) -> "Run":
        """Scans the URL and returns the run. The test fails unless that is clean."""
        result: Run | str
        try:
            result = canary.scan(url, **{"out": tmp_path_factory.mktemp("canary"), **options})
        except canary.UsageError as error:
            result = f"canary: {error}"
        return _clean(result)

    return scan


@pytest.fixture
def canary_scan_async(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Awaitable["Run"]]:
    """As `canary_scan`, to be awaited. The engine may run on the test's own event loop."""

    async def scan(url: str, **options: Any) -> "Run":
        """Scans the URL and returns the run. The test fails unless that is clean."""
        result: Run | str
        options = {"out": tmp_path_factory.mktemp("canary"), **options}
        try:
            result = await canary.scan_async(url, **options)
        except canary.UsageError as error:
            result = f"canary: {error}"
        return _clean(result)

    return scan


def _clean(result: "Run | str") -> "Run":
    """Returns a clean run. For any other, or for an error's text, fails the test."""
    if isinstance(result, str) or result.verdict != "clean":
        # No traceback: pytest would print the arguments, and a URL or a header may hold a key.
        pytest.fail(str(result), pytrace=False)
    return result
