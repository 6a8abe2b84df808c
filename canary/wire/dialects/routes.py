"""The addressing that most APIs share: a fixed route below a versioned base."""

import re
from collections.abc import Callable


def ending_in(route: str) -> Callable[[str], tuple[str, None] | None]:
    return lambda path: (path.removesuffix(route), None) if path.endswith(route) else None


def below_v1(route: str) -> Callable[[str, str | None], list[str]]:
    return lambda base, model: [route] if re.search(r"/v\d\w*$", base) else [f"/v1{route}", route]
