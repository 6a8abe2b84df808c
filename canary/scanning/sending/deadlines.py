"""The moments that --wait and --time-limit set, on the monotonic clock."""

import math
import time
from dataclasses import dataclass
from typing import Self

from canary.config.options import Options


@dataclass(frozen=True)
class Deadlines:
    """When the server must be up, and when the run must end. The default sets no bounds."""

    ready: float = -math.inf  # until then, a server that fails is taken to be starting
    end: float = math.inf

    @classmethod
    def from_now(cls, options: Options) -> Self:
        now = time.monotonic()
        end = now + (options.time_limit or math.inf)
        return cls(min(end, now + (options.wait or 0)), end)

    @property
    def wait_left(self) -> float:
        """The seconds that are left of --wait."""
        return max(0, self.ready - time.monotonic())

    @property
    def time_left(self) -> float:
        """The seconds that are left of --time-limit, which may be infinite."""
        return max(0, self.end - time.monotonic())
