"""The options of a scan. The command line, the Python API and a watch target share them."""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from canary.config.prices import Prices
from canary.config.reading import Settings
from canary.config.units import Count, Duration, OneOrMany, Size, Tenants, Tokens, parse_size

DEFAULT_PROBE = "standard"

# In dollars for a million tokens. Both are far outside what providers charge.
_LOWEST_PRICE = 0.001
_HIGHEST_PRICE = 10_000
_RESERVED_FIELDS = {"messages", "prompt", "stream", "max_tokens", "max_completion_tokens", "n"}


Names = Annotated[tuple[str, ...], OneOrMany]


def _body_fields(value: object, example: str) -> dict[str, Any]:
    """Returns the fields of --body or --variant, which come as JSON or as a table.

    Raises ValueError, which shows `example`, for anything but an object. It also refuses a field
    that canary sets itself.
    """
    try:
        fields = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ValueError(f"expected a JSON object, such as {example}")
    if reserved := _RESERVED_FIELDS & fields.keys():
        raise ValueError(f"canary sets {min(reserved)!r} itself; leave it out")
    return fields


class Options(Settings):
    """Every option, with its default. `cli/flags.py` says what each is for."""

    model: str | None = None
    answers_as: Names = ()
    probe: str = DEFAULT_PROBE  # or several, with commas
    skip: Names = ()
    pool: Tokens | None = None
    context: Tokens | None = None
    lengths: tuple[Tokens, ...] = ()
    from_run: Path | None = None
    request: Path | None = None

    tenants: Tenants | None = None
    trials: Count | None = None
    replicas: int = Field(1, ge=1, le=1000, strict=True)
    replica_header: str | None = None
    resolution: str = "2%"
    duration: Duration | None = None
    seed: int | None = Field(None, ge=0, strict=True)
    keep_going: bool = False
    strict: bool = False
    echo_only: bool = False
    accept: Names = ()
    keep_text: bool = False

    budget: Size | None = None
    price: float | None = None
    long_price: float | None = None
    output_price: float | None = None
    max_cost: float | None = Field(None, gt=0, allow_inf_nan=False)
    rpm: float | None = Field(None, gt=0)
    tpm: Tokens | None = None
    timeout: Duration = 600
    wait: Duration | None = None
    time_limit: Duration | None = None

    key_env: Names = ()
    header: Names = Field((), repr=False)
    body: dict[str, Any] = Field({}, repr=False)
    variant: tuple[dict[str, Any], ...] = Field((), repr=False, max_length=16)
    dialect: str | None = None
    stream: bool = True
    ca_cert: Path | None = None
    tokenizer: str | None = None

    @field_validator("probe", mode="before")
    @classmethod
    def _join_probes(cls, value: object) -> object:
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else value

    @field_validator("skip")
    @classmethod
    def _split_names(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        """Returns the names one by one, where some were given with commas between them."""
        names = tuple(filter(None, (name.strip() for each in given for name in each.split(","))))
        if given and not names:
            raise ValueError("name a check, as in burst")
        return names

    @field_validator("lengths", mode="before")
    @classmethod
    def _split_lengths(cls, value: object) -> object:
        """Splits at spaces and commas. `1100,2000` is two lengths, and `681,280` is one."""
        typed = value if isinstance(value, list | tuple) else [value]
        parts = (re.split(r"\s+|,(?![0-9]{3}(?:[,\s]|$))", str(each)) for each in typed)
        return [length for lengths in parts for length in lengths if length]

    @field_validator("resolution", mode="before")
    @classmethod
    def _tokens_or_percent(cls, value: object) -> str:
        """Returns a percentage as it was typed, and a size as plain digits."""
        text = str(value).strip()
        return text if re.fullmatch(r"[0-9]{1,2}(\.[0-9]+)?%", text) else str(parse_size(value))

    @field_validator("price", "long_price", "output_price")
    @classmethod
    def _of_a_million_tokens(cls, given: float | None) -> float | None:
        """Refuses an absurd price. That of one token would lift --max-cost a millionfold."""
        if given is not None and not _LOWEST_PRICE <= given <= _HIGHEST_PRICE:
            raise ValueError(
                f"give the dollars for a million tokens, from {_LOWEST_PRICE} to {_HIGHEST_PRICE:,}"
            )
        return given

    @field_validator("replica_header")
    @classmethod
    def _name_of_a_header(cls, given: str | None) -> str | None:
        """Returns the header's name in lower case. Refuses one that may hold a credential."""
        name = given and given.removesuffix(":").lower()
        if name is not None and not re.fullmatch(r"[\w.-]{1,100}", name, re.ASCII):
            raise ValueError("give only the header's name, as in x-upstream")
        if name and re.search(r"cookie|authoriz|authentic|api.?key|secret", name):
            raise ValueError(f"{name} may hold a credential, and a replica's name is saved")
        return name

    @field_validator("body", mode="before")
    @classmethod
    def _extra_fields(cls, value: object) -> object:
        return _body_fields(value, example='{"reasoning_effort": "low"}')

    @field_validator("variant", mode="before")
    @classmethod
    def _variants(cls, value: object) -> object:
        """Returns the fields of each variant. Refuses two that are alike."""
        given = value if isinstance(value, list | tuple) else [value]
        variants = [_body_fields(each, example='{"cache_salt": "a"}') for each in given]
        if variants == [{}] or any(variants.count(each) > 1 for each in variants):
            raise ValueError("each variant must differ from the others")
        return variants

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        """Refuses options that contradict each other, or that lack one which they need."""
        if self.pool and self.context and self.pool > self.context:
            raise ValueError(
                f"the pool ({self.pool:,}) is above the context ({self.context:,}); "
                "swap them or, if the pool does hold the context, leave the pool out"
            )
        if self.max_cost and not self.price:
            raise ValueError("a maximum cost needs a price, in dollars per million tokens")
        if (self.long_price or self.output_price) and not self.price:
            raise ValueError("the price of long prompts or of output needs the usual price too")
        if self.long_price and self.price and self.long_price < self.price:
            raise ValueError("the price of long prompts is below the usual price; swap them")
        return self

    @property
    def prices(self) -> Prices | None:
        return Prices(self.price, self.long_price, self.output_price) if self.price else None

    @property
    def variants(self) -> list[dict[str, Any]]:
        """The sets of fields to compare. One alone is compared with requests that have none."""
        return [*self.variant, {}] if len(self.variant) == 1 else [*self.variant]

    @property
    def token_cap(self) -> int | None:
        """The tighter of the caps on tokens and on money, where the prompts are short."""
        return self.token_cap_for(0)

    def token_cap_for(self, longest: int) -> int | None:
        """Returns the tighter of the caps on tokens and on money, for prompts up to that length."""
        prices, dollars = self.prices, self.max_cost
        affordable = prices.tokens_for(dollars, longest) if prices and dollars else None
        return min((cap for cap in (self.budget, affordable) if cap is not None), default=None)

    @property
    def trials_to_reach_each_replica(self) -> int:
        """How many requests land on one given replica at least once, 99 times in 100."""
        if self.replicas == 1:
            return 1
        return math.ceil(math.log(0.01) / math.log(1 - 1 / self.replicas))

    def trials_for(self, usual: int) -> int:
        """Returns --trials or else the usual number, raised if need be to reach each replica."""
        return self.trials or max(usual, self.trials_to_reach_each_replica)

    def resolution_at(self, tokens: int) -> int:
        """Returns to how many tokens an edge near this length is to be found."""
        if self.resolution.endswith("%"):
            return max(1, int(tokens * float(self.resolution[:-1]) / 100))
        return int(self.resolution)
