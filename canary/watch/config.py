"""The watch's config file."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator

from canary.client.endpoint import (
    Endpoint,
    is_name_of_a_variable,
    parse_url,
    read_keys,
    tls_context,
)
from canary.common.errors import UsageError
from canary.config.options import Names, Options
from canary.config.reading import Settings, read_toml, validate
from canary.config.units import Duration, OneOrMany, Size, parse_size
from canary.prompts import tokenizer
from canary.scanning.overflow.search import Edge
from canary.scanning.planning.hints import given_hints
from canary.scanning.planning.models import folder_in_target, is_a_pattern
from canary.scanning.planning.names import split
from canary.scanning.planning.plan import chosen_probe, validate_accepted
from canary.scanning.planning.probe import Probe
from canary.scanning.planning.shapes import Shape, read_shape
from canary.watch.webhook import Service, Webhook, service_at

_MOST_TARGETS = 500  # the schedule's limits on open files are made for so many
_NO_ROUTING_KEY = (
    "PagerDuty will refuse every alert: export its routing key as PAGERDUTY_ROUTING_KEY, or under "
    "the name in routing_key_env"
)


class Target(Options):
    """One [[target]] table: a scan's options, and the keys that only the watch has."""

    name: str
    url: str = Field(repr=False)
    daily_budget: Size
    interval: Duration = 3600
    preflight_interval: Duration | None = None
    escalate: bool = False
    keep_runs: int = Field(48, ge=1, le=10_000, strict=True)
    probe: str = "quick"
    skip_models: Names = ()
    short_checks: int = 20_000
    blind_probes: int = Field(3, ge=1, le=1000, strict=True)  # inconclusive passes before an alert

    # After a change to one of these, the long prompts that were sent vouch for nothing.
    DEPLOYMENT: ClassVar[set[str]] = {
        *("model", "pool", "context", "replicas", "replica_header", "probe", "lengths"),
    }

    @field_validator("short_checks", mode="before")
    @classmethod
    def _a_size_or_off(cls, value: object) -> int:
        return 0 if str(value).strip().lower() in ("0", "false", "off") else parse_size(value)

    @field_validator("name")
    @classmethod
    def _usable_as_a_folder(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w.-]{0,63}", name):
            raise ValueError(
                "use up to 64 letters, digits, dots, dashes and underscores, with no spaces"
            )
        return name

    @property
    def has_many_models(self) -> bool:
        """Whether its `model` is a pattern."""
        return is_a_pattern(self.model)

    def for_model(self, model: str) -> Self:
        """Returns the target for one model of this one's pattern. Its name becomes a folder."""
        return self.model_copy(update={"name": folder_in_target(self.name, model), "model": model})

    @property
    def between_preflights(self) -> float:
        """The seconds between two preflights: by default a minute, or a tenth of the interval."""
        return self.preflight_interval or min(60, self.interval / 10)

    @property
    def scan_options(self) -> Options:
        """The options for a pass.

        They lack the watch's own keys, since a run saves its options and a URL may be secret.
        """
        given = self.model_dump(include=self.model_fields_set & Options.model_fields.keys())
        probe = {} if self.lengths else {"probe": self.probe}
        return Options.model_validate(given | probe | {"keep_going": False})

    def load_probe(self) -> Probe:
        """Returns the target's probe, adapted to run unattended.

        Its step for the edge, the longest prompt that is read, gets the default settings, so that
        it may search for one that has moved. Steps seek proof of a leak only with `escalate`.
        """
        probe = chosen_probe(self.scan_options)
        steps = [Edge() if isinstance(step, Edge) else step for step in probe.steps]
        return replace(
            probe,
            keep_going=False,
            steps=tuple(
                step.model_copy(update={"prove": self.escalate})
                if "prove" in type(step).model_fields
                else step
                for step in steps
            ),
        )


class _File(Settings):
    """The top level of the config file, as it is written."""

    state: str | None = None
    listen: str | int | None = None
    textfile: str | None = None
    webhook: Names = Field((), repr=False)
    webhook_env: Names = ()
    webhook_format: Annotated[tuple[Service, ...], OneOrMany] = ()
    webhook_ca_cert: str | None = None
    routing_key_env: str = "PAGERDUTY_ROUTING_KEY"
    defaults: dict[str, Any] = Field(default_factory=dict, repr=False)
    target: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True)
class Config:
    """A config file that has been read and checked, with its paths resolved."""

    path: Path
    targets: list[Target]
    state: Path
    listen: tuple[str, int] | None
    textfile: Path | None
    webhooks: list[Webhook]
    warnings: list[str]

    def state_file(self, name: str) -> Path:
        return self.state / name / "state.json"

    def target_of(self, name: str) -> Target | None:
        """Returns the config's target for a state folder's name, or None if it has none.

        The name TARGET+MODEL is that of one model of a target with a pattern. Such a target's own
        name gives None.
        """
        configured_name, plus, _ = name.partition("+")
        is_of_a_pattern = bool(plus)
        for target in self.targets:
            if target.name == configured_name and target.has_many_models == is_of_a_pattern:
                return target
        return None

    def command(self, flag: str, name: str) -> str:
        """Returns the command line that applies a flag, such as `resume`, to a target."""
        return f"canary watch {shlex.quote(str(self.path))} --{flag} {name}"


def load_config(path: Path, *, to_connect: bool = True, to_alert: bool = False) -> Config:
    """Reads a config, and checks all that can be checked without a network.

    Paths are relative to the file. Without `to_connect` it asks for no key, which an on-call
    engineer's shell may not have. With `to_alert` it still reads the webhooks.
    """
    file = _read_file(path)
    targets = _targets(file, path, to_connect)
    webhooks = _webhooks(file, path) if to_connect or to_alert else []
    warnings = _warnings(targets if to_connect else [], webhooks)
    default_listen = "off" if file.textfile else "127.0.0.1:9477"
    return Config(
        path=path,
        targets=targets,
        state=_beside(path, file.state or f"{path.stem}-state"),
        listen=_address(str(file.listen or default_listen), path),
        textfile=_beside(path, file.textfile) if file.textfile else None,
        webhooks=webhooks,
        warnings=warnings,
    )


def _read_file(path: Path) -> _File:
    """Returns the file's top level. Raises UsageError for a key or a table that is out of place."""
    content = _underscored(read_toml(path))
    if not isinstance(content.get("target", []), list):
        raise UsageError(f"{path}: write each target as [[target]], with double brackets")
    if misplaced := content.keys() & Target.model_fields.keys():
        raise UsageError(f"{path}: {misplaced.pop()} belongs under [defaults] or a [[target]]")
    if not isinstance(content.get("defaults", {}), dict):
        raise UsageError(
            f"{path}: write the defaults as one [defaults] table, with single brackets"
        )
    return validate(_File, content, str(path))


def _targets(file: _File, path: Path, to_connect: bool) -> list[Target]:
    """Returns the file's targets, each with the defaults filled in and a name of its own."""
    if not 0 < len(file.target) <= _MOST_TARGETS:
        raise UsageError(f"{path}: a config needs 1 to {_MOST_TARGETS} [[target]] tables")
    defaults = _defaults(file.defaults, path)
    targets = [
        _target(defaults, table, path, number, to_connect)
        for number, table in enumerate(file.target, 1)
    ]
    # Names become folders, which some systems match without regard to case.
    for name, times in Counter(target.name.lower() for target in targets).items():
        if times > 1:
            raise UsageError(f"{path}: name: {name!r} is a duplicate; give each target its own")
    return targets


def _warnings(targets: list[Target], webhooks: list[Webhook]) -> list[str]:
    """Returns a warning for a missing routing key, and for each option that no step reads."""
    warnings = []
    if any(each.service == "pagerduty" and not each.routing_key for each in webhooks):
        warnings.append(_NO_ROUTING_KEY)
    for target in targets:
        warnings += [f"{target.name}: {w}" for w in target.load_probe().unread_options(target)]
    return warnings


def _underscored(table: dict[str, Any]) -> dict[str, Any]:
    """Returns the table with its keys spelt as fields, since they may be spelt as the flags are."""
    return {"from_run" if key == "from" else key.replace("-", "_"): v for key, v in table.items()}


def _beside(config: Path, name: object) -> Path:
    """Returns the path that a name in the config stands for, relative to that file."""
    return config.parent / Path(str(name)).expanduser()


def _defaults(table: dict[str, Any], path: Path) -> dict[str, Any]:
    """Returns the [defaults] table, checked by itself so that a slip is reported where it is."""
    where = f"{path}, [defaults]"
    table = _prepared(table, path, where)
    if "name" in table:
        raise UsageError(f"{where}: name belongs under a [[target]]")
    # Only these can depend on a key that a target gives.
    dependent = ("max_cost", "long_price", "output_price", "pool")
    alone = {key: value for key, value in table.items() if key not in dependent}
    validate(Target, {"name": "defaults", "url": "", "daily_budget": 1} | alone, where)
    return table


def _prepared(table: dict[str, Any], path: Path, where: str) -> dict[str, Any]:
    """Returns a target's table, or the defaults, with its keys respelt and its paths resolved.

    Raises UsageError for a key that belongs at the top, or that holds a secret. A tokenizer or a
    probe is a path only if it has a suffix. `where` begins each error's message.
    """
    table = _underscored(table)
    if misplaced := table.keys() & _File.model_fields.keys():
        raise UsageError(
            f"{where}: {misplaced.pop()} belongs above the first [defaults] or [[target]]"
        )
    if secrets := table.keys() & {"key", "api_key", "token"}:
        raise UsageError(
            f"{where}: {secrets.pop()}: a key never goes in a file; name its variable in key_env"
        )
    for key in table.keys() & {"tokenizer", "ca_cert", "from_run", "request"}:
        if key != "tokenizer" or Path(str(table[key])).suffix:
            table[key] = str(_beside(path, table[key]))
    if "probe" in table:
        given = table["probe"] if isinstance(table["probe"], list) else split(str(table["probe"]))
        table["probe"] = [_beside(path, n) if Path(str(n)).suffix else n for n in given]
    return table


def _target(
    defaults: dict[str, Any], table: dict[str, Any], path: Path, number: int, to_connect: bool
) -> Target:
    """Returns the target of one table. With `to_connect`, it tries all that a pass will load."""
    where = f"{path}, target {table.get('name', number)!r:.70}"
    target = validate(Target, defaults | _prepared(table, path, where), where)
    if not to_connect:
        return target
    checks: dict[str, Callable[[], object]] = {
        "key_env": lambda: read_keys(target.key_env),
        "url": lambda: parse_url(target.url),
        "probe": target.load_probe,
        "skip": lambda: target.load_probe().without(target.skip),
        "request": lambda: target.request and _shape_of(target),
        "accept": lambda: validate_accepted(target.accept),
        "tokenizer": lambda: tokenizer.counter(target.tokenizer),
        "pool or context": lambda: given_hints(target),
        "header, dialect or ca_cert": lambda: Endpoint(target.url, target),
    }
    for key, check in checks.items():
        try:
            check()
        except UsageError as error:
            raise UsageError(f"{where}: {key}: {error}") from None
    return target


def _shape_of(target: Target) -> Shape:
    """Reads the file that the target's `request` names."""
    assert target.request
    return read_shape(target.request, Endpoint(target.url, target).dialect)


def _address(listen: str, path: Path) -> tuple[str, int] | None:
    """Returns the host and the port that `listen` gives, or None for "off"."""
    if listen == "off":
        return None
    host, _, port = listen.rpartition(":")
    if not re.fullmatch("[0-9]{1,5}", port) or int(port) > 65535:
        raise UsageError(f'{path}: listen: write an address such as "127.0.0.1:9477", or "off"')
    return host.strip("[]") or "127.0.0.1", int(port)


def _webhooks(file: _File, path: Path) -> list[Webhook]:
    """Returns the file's webhooks. Each has the service that is given, or that its URL suggests.

    PagerDuty's routing key comes from the environment, or else from the URL's path.
    """
    urls = _webhook_urls(file, path)
    formats = file.webhook_format
    if len(formats) not in (0, 1, len(urls)):
        raise UsageError(f"{path}: webhook_format: give one for all the webhooks, or one for each")
    webhooks = []
    for at, url in enumerate(urls):
        name = f"webhook {at + 1}" if len(urls) > 1 else "the webhook"
        try:
            parsed = parse_url(url)
            ca_cert = _webhook_ca_cert(file, path)
        except UsageError as error:
            raise UsageError(f"{path}: {name.removeprefix('the ')}: {error}") from None
        key_in_path = re.search(r"/integration/(\w+)/enqueue", parsed.path)
        key = os.environ.get(file.routing_key_env, key_in_path[1] if key_in_path else "").strip()
        service = formats[at % len(formats)] if formats else service_at(parsed)
        webhooks.append(Webhook(parsed, service, ca_cert, key, name))
    return webhooks


def _webhook_urls(file: _File, path: Path) -> list[str]:
    """Returns each distinct URL, those of `webhook_env` first."""
    urls = []
    for variable in filter(None, file.webhook_env):
        if not (url := os.environ.get(variable, "").strip()):
            named = variable if is_name_of_a_variable(variable) else "that variable"
            raise UsageError(f"{path}: webhook_env: {named} is not set; export it")
        urls.append(url)
    return list(dict.fromkeys([*urls, *filter(None, file.webhook)]))


def _webhook_ca_cert(file: _File, path: Path) -> Path | None:
    """Returns the webhooks' private CA, if any. Raises UsageError if TLS cannot be set up."""
    # The path is made absolute because the TLS context is cached by it.
    ca_cert = _beside(path, file.webhook_ca_cert).absolute() if file.webhook_ca_cert else None
    tls_context(ca_cert)
    return ca_cert
