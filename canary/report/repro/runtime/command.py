"""The script's command line."""

import argparse
import json
import os
import re
import sys
from typing import NoReturn

from canary.report.repro.runtime.client import Client, finish
from canary.report.repro.runtime.evidence import MOST_CONTROLS
from canary.report.repro.runtime.plan import Plan, cost_of
from canary.report.repro.runtime.player import Player


def main(plan: Plan, description: str) -> NoReturn:
    given = arguments_for(plan, description)
    keys, headers = keys_for(plan, given.key_env), dict(plan.headers)
    for name, _, value in (line.partition(":") for line in given.header):
        headers[name.strip().lower()] = os.path.expandvars(value.strip())
    if not all(
        text.isascii() and text.isprintable() for text in [*keys, *headers, *headers.values()]
    ):
        finish(2, "A key or a header holds a character that none may have.")
    lacks_the_body = "body" in plan.withheld and not given.body
    if lacks_the_body or ("variant" in plan.withheld and len(given.variant) != plan.variants):
        options = " and --".join(plan.withheld)
        finish(2, f"The scan sent a secret field, which was not saved; pass --{options} as it did.")
    if not re.match("https?://[^@/]+($|/)", given.url):
        finish(2, "Write the URL in full, as in http://localhost:8000/v1, and with no login in it.")

    print(f"This sends at most {given.budget:,} tokens.")
    for name in {name.lower() for name in plan.header_names} - headers.keys():
        print(f"The scan also sent the header {name!a}; --header adds it.")
    if not given.yes and not (sys.stdin.isatty() and input("Go ahead? [y/N] ") == "y"):
        finish(2, "Nothing was sent. Pass --yes to go ahead.")
    client = Client(plan, given.url, keys, headers, given.ca_cert)
    try:
        Player(plan, client, given.budget, [given.body, *given.variant]).run()
    except Exception as error:  # its message may quote an answer
        finish(5, f"INCONCLUSIVE: a reply could not be read ({type(error).__name__})")


def arguments_for(plan: Plan, description: str) -> argparse.Namespace:
    most = cost_of(plan.opening, plan) + MOST_CONTROLS * cost_of(plan.control, plan)
    most += plan.attempts * plan.rounds * cost_of(plan.sequence, plan)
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
    variables = named or [name for name in plan.key_variables if name in os.environ]
    keys = [os.environ.get(name, "").strip() for name in variables or ["CANARY_API_KEY"]]
    if named and not all(keys):
        finish(2, "A variable that --key-env names is not set.")
    if plan.needs_two_keys and len(set(keys)) < 2:
        finish(2, "This fault is between two accounts; give --key-env twice.")
    return keys
