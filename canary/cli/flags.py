"""The flags that several commands take. `Options` validates them and holds their defaults."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, Option

if TYPE_CHECKING:
    from canary.config.options import Options

Command = TypeVar("Command", bound=Callable[..., None])

_URL = "The API's base, with or without /v1, or the full endpoint."

Url = Annotated[str, Argument(metavar="URL", help=_URL)]
UrlOrConfig = Annotated[
    str, Argument(metavar="URL|CONFIG", help=f"{_URL} Or a watch's config, for all its targets.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of text.")]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="The run's folder. [default: a new one in ./reports]")
]
Yes = Annotated[bool, Option("--yes", "-y", help="Allow a budget of over 1M tokens, unasked.")]
CheckFiles = Annotated[
    list[Path] | None,
    Option("--probe", metavar="FILE.py", help="The file of a check that the run used."),
]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Print the details too.")]
DryRunFlag = Annotated[bool, Option("--dry-run", help="Print the plan and its cost, and stop.")]

# Option name: its type, what the help calls its value, and the help.
FLAGS: dict[str, tuple[Any, str | None, str]] = {
    "model": (str, "NAME", "Needed if there are several. A scan also takes '*' or 'glm-*'."),
    "answers_as": (list[str], "NAME", "Another name that the model gives in its answers."),
    "probe": (
        list[str],
        "NAME|FILE",
        "Probes, checks or a .py file of checks, as in a,b. [default: standard]",
    ),
    "skip": (list[str], "NAME", "Checks to leave out, as in a,b. The run can pass without them."),
    "pool": (str, "TOKENS", "The prefill pool, if known: 681280, 681,280 or 681k."),
    "context": (str, "TOKENS", "The advertised context, if the engine does not state it."),
    "from_run": (Path, "RUN", "Take the edge from a run, or carry on one that was cut short."),
    "request": (Path, "FILE", "Also test this JSON body's shape. Its text is never sent."),
    "lengths": (list[str], "TOKENS", "Send just these lengths: repeat it, or write 1100,2000."),
    "tenants": (int, "N", "Concurrent tenants. [default: 4; 16 in a crowd]"),
    "trials": (int, "N", "Trials in each experiment. [default: the probe's]"),
    "replicas": (int, "N", "Replicas behind the URL; adds trials to reach each."),
    "replica_header": (str, "NAME|off", "Names the replica. [default: LiteLLM's or SMG's]"),
    "resolution": (str, "TOKENS|N%", "How closely to find the edge. [default: 2%]"),
    "duration": (str, "TIME", "How long `soak` runs. [default: 10m]"),
    "seed": (int, "N", "Repeats the plan of generated traffic. Canaries stay random."),
    "keep_going": (bool, None, "Do not stop at the first proof."),
    "strict": (bool, None, "Make any warning `suspect`."),
    "echo_only": (bool, None, "For a weak model: claim only that each prompt's last line is read."),
    "accept": (list[str], "CODE", "A finding to live with, such as shared-cache."),
    "keep_text": (bool, None, "Save answers. They may hold real customers' text."),
    "budget": (str, "TOKENS", "A hard cap on tokens. [default: the probe's worst case]"),
    "price": (float, "DOLLARS", "The list price of a million tokens of prompt."),
    "long_price": (float, "DOLLARS", "The price in prompts over 128k. [default: twice --price]"),
    "output_price": (float, "DOLLARS", "The price of output. [default: 8 times --price]"),
    "max_cost": (float, "DOLLARS", "A hard cap on money; needs --price."),
    "rpm": (float, "N", "At most this many prompts a minute."),
    "tpm": (str, "TOKENS", "At most this many tokens a minute. [default: the API's, once met]"),
    "timeout": (str, "TIME", "The longest that one request may take. [default: 600s]"),
    "wait": (str, "TIME", "Wait so long for a server that is still starting."),
    "time_limit": (
        str,
        "TIME",
        "End the run after so long, --wait included; it is then not clean.",
    ),
    "key_env": (
        list[str],
        "NAME",
        "A variable with a key, once per key. [default: CANARY_API_KEY]",
    ),
    "header": (list[str], "'NAME: VALUE'", "An extra header; ${VAR} in it is filled in."),
    "body": (str, "JSON", "Extra fields for every request."),
    "variant": (list[str], "JSON", "Fields that must never share a cache; once for each set."),
    "dialect": (
        str,
        "NAME",
        "chat, completions, messages, responses, gemini, ollama, bedrock, workers-ai, embeddings, "
        "ollama-embed, rerank or a plugin. [default: from the URL]",
    ),
    "stream": (bool, None, "Stream answers. [default: stream]"),
    "ca_cert": (Path, "FILE", "Trust this private CA (PEM)."),
    "tokenizer": (str, "NAME|FILE", "Counts where there is no usage: tiktoken or tokenizer.json."),
}
# The order of `--help`, for the commands that take most of these.
GROUPS = {
    "Arguments": ("run", "url"),
    "Start here": ("model", "dry_run", "budget", "yes", "key_env", "expect", "help"),
    "What to test": (
        *("probe", "skip", "target", "skip_models", "request", "lengths", "variant"),
        *("trials", "tenants", "duration", "seed", "from_run"),
    ),
    "What you know of the engine": (
        *("pool", "context", "replicas", "replica_header", "answers_as", "tokenizer"),
    ),
    "Money, rate and time": (
        *("price", "max_cost", "long_price", "output_price", "rpm", "tpm"),
        *("time_limit", "timeout", "wait"),
    ),
    "How to connect": ("dialect", "header", "body", "stream", "ca_cert"),
    "How to judge": ("accept", "strict", "echo_only", "keep_going", "resolution"),
    "Output": ("out", "as_json", "verbose", "keep_text"),
}
_SPELLINGS = {"from_run": "--from", "stream": "--stream/--no-stream"}


def taking(*names: str) -> Callable[[Command], Command]:
    """Gives a command these flags, in place of its `**flags`."""

    def add_flags(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        signature = inspect.Signature([*own, *map(_parameter, names)])
        vars(command)["__signature__"] = signature
        command.__annotations__ = {p.name: p.annotation for p in signature.parameters.values()}
        return command

    return add_flags


def _parameter(name: str) -> inspect.Parameter:
    """Returns the keyword parameter from which typer makes this flag."""
    kind, metavar, text = FLAGS[name]
    spelling = _SPELLINGS.get(name, f"--{name.replace('_', '-')}")
    option = Option(None, spelling, metavar=metavar, help=text, show_default=False)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind | None
    )


def load_checks(files: list[Path] | None) -> None:
    """Installs the checks of these Python files."""
    from canary.common import plugins
    from canary.common.errors import UsageError

    for file in files or ():
        if file.suffix != ".py":
            raise UsageError("here, --probe only names the .py file of a check that the run used")
        plugins.load_file(file)


def to_options(flags: dict[str, Any]) -> "Options":
    """Validates the flags that were given. Raises UsageError for a bad one."""
    from canary.config.options import Options
    from canary.config.reading import validate

    return validate(Options, given(flags))


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns those of the flags that were typed."""
    return {name: value for name, value in flags.items() if value not in (None, [])}
