"""Whether two names mean one model. Gateways add a provider, a tag or a snapshot's date."""

import re

_SNAPSHOT = re.compile(
    r"[-@](?:preview-)?(20\d\d-?\d\d-?\d\d|\d\d-\d\d|\d\d-20\d\d|[012]\d{3}|00\d|latest)(?:-v\d)?$"
)


def same_model(asked: str, answered: str) -> bool:
    """Returns whether two names mean one model.

    A name with no date or tag stands for any. Two dates, or two tags, must agree.
    """
    (stem, *details), (other_stem, *other_details) = _parts(asked), _parts(answered)
    pairs = zip(details, other_details, strict=True)
    return stem == other_stem and all(a == b or not a or not b for a, b in pairs)


def _parts(name: str) -> tuple[str, str, str]:
    """Returns a name's stem, its date and its tag (after a colon), without any provider's prefix.

    The last two are empty if it has none, or if they say "latest".
    """
    base, _, tag = name.lower().rpartition("/")[2].removesuffix(".gguf").partition(":")
    stem, *snapshot = _SNAPSHOT.split(re.sub(r"[._ ]", "-", base))
    date = snapshot[0] if snapshot else ""
    return stem, date.replace("-", "").removeprefix("latest"), tag.removeprefix("latest")
