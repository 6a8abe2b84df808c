"""`canary.audit`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canary.api.run import Run
from canary.auditing import report, results
from canary.auditing.options import AuditOptions
from canary.auditing.run import audited
from canary.common.screen import UNWRAPPED
from canary.config.reading import validate

if TYPE_CHECKING:
    import pandas

Location = str | PathLike[str]


@dataclass(frozen=True, eq=False)
class Audit:
    """The result of an audit. `str(audit)` is what the terminal shows."""

    verdict: str  # none, proven, affected or inconclusive
    exit_code: int
    path: Path
    affected: "pandas.DataFrame" = field(repr=False)
    exposed: "pandas.DataFrame" = field(repr=False)
    customers: "pandas.DataFrame" = field(repr=False)
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


def audit(
    *logs: Location | Iterable[Location], out: Location | None = None, **options: Any
) -> Audit:
    """Audits request logs. `options` are the flags of `canary audit`, as in `pool="681k"`."""
    groups = ([each] if isinstance(each, str | PathLike) else each for each in logs)
    paths = [Path(log).expanduser() for group in groups for log in group]
    if isinstance(run := options.get("run"), Run):
        options["run"] = run.path
    settings = validate(AuditOptions, options, "audit")
    with audited(paths, settings, Path(out).expanduser() if out else None) as done:
        frames = {name: done.database.execute(f"FROM {name}_out").df() for name in results.TABLES}
    for frame in frames.values():
        for column in frame.select_dtypes("datetime"):
            frame[column] = frame[column].dt.tz_localize("UTC")
    summary = done.summary
    text = report.screen(summary, done.folder, verbose=True).text(UNWRAPPED)
    return Audit(summary.verdict, summary.exit_code, done.folder, _text=text, **frames)
