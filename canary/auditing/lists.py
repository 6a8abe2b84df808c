"""The query that gives the affected and the exposed requests. Its text is lists.sql.jinja.

It grades each answered request by what its node logged, by its length, and by how soon its first
token came. Then it counts, for each engine, the tokens of prompts written so far. A request is
exposed if an affected one followed it within a few pools of those.
"""

from collections.abc import Sequence
from importlib.resources import files

import jinja2
import sqlglot
from sqlglot import exp

from canary.auditing.database import Database, literal
from canary.auditing.fault import Fault
from canary.auditing.names import Names
from canary.auditing.options import AuditOptions

GRADES = {1: "proven", 2: "certain", 3: "likely", 4: "possible"}  # by rank, the surest first
RANKS = {grade: rank for rank, grade in GRADES.items()}
BANDS_PER_E = 2.885  # so that each band of lengths spans a factor of 1.4
# Quoted text has been seen to lie for 2.3 decode pools of other prompts.
POOLS_OF_EXPOSURE = 4

_LARGE_STEPS = ("served", "graded", "timed", "writers", "positions")  # these are never stored


def query(fault: Fault, options: AuditOptions, names: Names, *, timed: bool) -> exp.Query:
    """Returns the query for this fault. `timed` says that the logs may have first tokens' times."""
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined)
    environment.filters["sql"] = lambda v: literal(tuple(v) if isinstance(v, Sequence) else v)
    template = environment.from_string(files(__package__).joinpath("lists.sql.jinja").read_text())
    since, until = options.period
    known = {"since": since, "until": until, "pools": POOLS_OF_EXPOSURE}
    parsed = sqlglot.parse_one(
        template.render(
            vars(fault) | vars(names) | known, timed=timed, grade=RANKS, bands_per_e=BANDS_PER_E
        ),
        "duckdb",
    )
    assert isinstance(parsed, exp.Query)
    return parsed


class Steps:
    """Runs the query's steps in order, and keeps each as a table or a view of that name."""

    def __init__(self, database: Database, whole: exp.Query) -> None:
        self._database = database
        self._steps = iter(whole.ctes)

    def run_through(self, last: str) -> None:
        """Runs the steps that have not been run, up to and including the one named `last`."""
        # Each join has its small side on the right. DuckDB's guesses would put the log in memory.
        self._database.execute("SET disabled_optimizers = 'join_order, build_side_probe_side'")
        for step in self._steps:
            kind = "VIEW" if step.alias in _LARGE_STEPS else "TABLE"
            self._database.execute(f"CREATE {kind} {step.alias} AS {step.this.sql('duckdb')}")
            if step.alias == last:
                break
        self._database.execute("RESET disabled_optimizers")
