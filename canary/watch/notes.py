"""`--resume` and `--dismiss`. A running watch holds the lock, so they leave it a note."""

from pathlib import Path
from typing import Literal

from canary.common.errors import UsageError
from canary.common.files import write_atomically
from canary.common.text import nearest
from canary.watch.config import Config, Target
from canary.watch.open_finding import OpenFinding
from canary.watch.state import State
from canary.watch.status import state_of

Kind = Literal["resume", "dismiss"]


def leave(config: Config, name: str, kind: Kind) -> None:
    """Leaves a note in the folder of the named target, and of each of its models.

    The note lists the findings that there are now, so that it cannot touch a later one.
    """
    targets = _targets_by_name(config)
    if name not in targets:
        raise UsageError(f"{config.path} has no target {name!r}; {nearest(name, targets)}")
    for target in targets[name]:
        path = _path(config, target.name, kind)
        findings = state_of(config, target).findings
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, "".join(f"{finding.run}\n" for finding in findings))
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _targets_by_name(config: Config) -> dict[str, list[Target]]:
    """Returns the targets that each name stands for. That of a pattern includes its models."""
    targets = {target.name: [target] for target in config.targets}
    for target in config.targets:
        if target.has_many_models:
            for of_model in map(target.for_model, state_of(config, target).models):
                targets[of_model.name] = [of_model]
                targets[target.name].append(of_model)
    return targets


def read(config: Config, name: str, kind: Kind, state: State) -> list[OpenFinding] | None:
    """Returns the open findings that a note is about, or None if there is no such note."""
    path = _path(config, name, kind)
    if not path.exists():
        return None
    runs = path.read_text(encoding="utf-8").splitlines()
    return [finding for finding in state.findings if str(finding.run) in runs]


def remove(config: Config, name: str, kind: Kind) -> None:
    _path(config, name, kind).unlink()


def _path(config: Config, name: str, kind: Kind) -> Path:
    return config.state / name / kind
