"""The `canary_scan` fixture. pytest finds it once canary is installed."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from canary.run import Run


@pytest.fixture
def canary_scan(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., "Run"]:
    """Scans as `canary.scan` does, and fails the test, with the evidence, unless it is clean."""
    from canary import api
    from canary.errors import UsageError

    def scan(url: str, **options: Any) -> "Run":
        # No traceback: pytest would print the arguments, and a URL or a header may hold a key.
        try:
            run = api.scan(url, **{"out": tmp_path_factory.mktemp("canary"), **options})
        except UsageError as error:
            problem = f"canary: {error}"
        else:
            if run.verdict == "clean":
                return run
            problem = str(run)
        pytest.fail(problem, pytrace=False)

    return scan
