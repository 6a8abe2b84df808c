"""The script's command line."""

import argparse
import json
import os
import re
import sys
from typing import NoReturn

from canary.report.repro.runtime.client import EXIT_BAD_USAGE, EXIT_INCONCLUSIVE, Client, finish
from canary.report.repro.runtime.evidence import MOST_CONTROLS
from canary.report.repro.runtime.plan import Plan, cost_of
from canary.report.repro.runtime.player import Player


def main(plan: Plan, description: str) -> NoReturn:
    """Reads the command line, asks for consent, plays the plan, and exits with the verdict."""
    given = arguments_for(plan, description)
    keys = keys_for(plan, given.key_env)
    headers = dict(plan.headers)
    for line in given.header:
        name, _, value = line.partition(":")
        headers[name.strip().lower()] = os.path.expandvars(value.strip())
    end_on_bad_usage(plan, given, [*keys, *headers, *headers.values()])
    ask_to_go_ahead(plan, given, headers)
    client = Client(plan, given.url, keys, headers, given.ca_cert)
    try:
        Player(plan, client, given.budget, [given.body, *given.variant]).run()
    except Exception as error:  # its message may quote an answer
        finish(
            EXIT_INCONCLUSIVE, f"INCONCLUSIVE: a reply could not be read ({type(error).__name__})"
        )


def end_on_bad_usage(plan: Plan, given: argparse.Namespace, header_texts: list[str]) -> None:
    """Ends the script if a header or the URL is malformed, or a secret field was not given.

    The secrets in the scan's --body and --variant were not saved, so the user must pass them again.
    """
    if not all(text.isascii() and text.isprintable() for text in header_texts):
        finish(EXIT_BAD_USAGE, "A key or a header holds a character that none may have.")
    lacks_the_body = "body" in plan.withheld and not given.body
    lacks_a_variant = "variant" in plan.withheld and len(given.variant) != plan.variants
    if lacks_the_body or lacks_a_variant:
        options = " and --".join(plan.withheld)
        finish(
            EXIT_BAD_USAGE,
            f"The scan sent a secret field, which was not saved; pass --{options} as it did.",
        )
    if not re.match("https?://[^@/]+($|/)", given.url):
        finish(
            EXIT_BAD_USAGE,
            "Write the URL in full, as in http://localhost:8000/v1, and with no login in it.",
        )


def ask_to_go_ahead(plan: Plan, given: argparse.Namespace, headers: dict[str, str]) -> None:
    """Prints the cost and any header that is missing. Ends the script unless the user agrees."""
    print(f"This sends at most {given.budget:,} tokens.")
    for name in {name.lower() for name in plan.header_names} - headers.keys():
        print(f"The scan also sent the header {name!a}; --header adds it.")
    if not given.yes and not (sys.stdin.isatty() and input("Go ahead? [y/N] ") == "y"):
        finish(EXIT_BAD_USAGE, "Nothing was sent. Pass --yes to go ahead.")


def arguments_for(plan: Plan, description: str) -> argparse.Namespace:
    """Returns the parsed arguments. The default budget is the most that the plan can use."""
    most = cost_of(plan.opening, plan) + MOST_CONTROLS * cost_of(plan.control, plan)
    most += plan.attempts * plan.rounds * cost_of(plan.sequence, plan)
    if plan.interruptions:
        most += cost_of([*plan.sequence, *plan.interruptions], plan)
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("url", metavar="URL", help="the API's base, or the full endpoint")
    add("--key-env", action="append", metavar="NAME", help="a variable with a key, once per key")
    add("--header", action="append", metavar="'NAME: VALUE'", help="${VAR} is filled in")
    if plan.withheld:
        add("--body", type=json.loads, metavar="JSON", help="as in the scan, for its secret fields")
        add("--variant", type=json.loads, action="append", metavar="JSON", help="likewise, each")
    add("--ca-cert", metavar="FILE", help="a private CA (PEM)")
    add("--budget", type=int, metavar="TOKENS", help="a hard cap", default=most)
    add("--yes", action="store_true", help="do not ask first")
    parser.set_defaults(body={}, variant=[], header=[])
    for option in ("--body", "--ca-cert", "--budget"):
        if sum(word.partition("=")[0] == option for word in sys.argv) > 1:
            parser.error(f"{option} was given twice; give it once")
    return parser.parse_args()


def keys_for(plan: Plan, named: list[str] | None) -> list[str]:
    """Returns the keys in the variables `named`, or else in the scan's, or in CANARY_API_KEY.

    It ends the script if one that was named is not set, or if the fault needs a second key.
    """
    variables = named or [name for name in plan.key_variables if name in os.environ]
    keys = [os.environ.get(name, "").strip() for name in variables or ["CANARY_API_KEY"]]
    if named and not all(keys):
        finish(EXIT_BAD_USAGE, "A variable that --key-env names is not set.")
    if plan.needs_two_keys and len(set(keys)) < 2:
        finish(EXIT_BAD_USAGE, "This fault is between two accounts; give --key-env twice.")
    return keys
