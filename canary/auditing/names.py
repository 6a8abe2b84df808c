"""Matches the models and replicas that a run names with those in the logs."""

from dataclasses import dataclass, field

from canary.auditing.database import Database
from canary.auditing.fault import Fault
from canary.auditing.options import AuditOptions
from canary.common.errors import UsageError
from canary.common.model_names import same_model
from canary.common.text import listed

_MOST_MODELS = 1000  # whose names are compared with each other


@dataclass(frozen=True)
class Names:
    """The models and replicas that the fault bears on, as the logs spell them."""

    models: list[str] = field(default_factory=list)  # those in doubt; empty for all
    aliases: dict[str, str] = field(default_factory=dict)  # for one name of a model, its first
    faulty_replicas: list[str] = field(default_factory=list)  # empty if any may be


def names_in(database: Database, fault: Fault, options: AuditOptions) -> Names:
    """Returns how the logs spell the models and replicas that may have had the fault.

    It also maps each further spelling of a model to the first.
    """
    query = "SELECT DISTINCT model FROM logged_requests WHERE model IS NOT NULL ORDER BY 1"
    logged = [name for [name] in database.execute(query).fetchall()]
    compared = logged[:_MOST_MODELS]
    firsts = {name: next(n for n in compared if same_model(n, name)) for name in compared}
    aliases = {name: first for name, first in firsts.items() if name != first}
    return Names(_in_doubt(logged, fault, options), aliases, _faulty_replicas(database, fault))


def _in_doubt(logged: list[str], fault: Fault, options: AuditOptions) -> list[str]:
    """Returns those of the `logged` model names that mean the model of --model or of the run.

    An empty list means that any model may be faulty. Raises UsageError if the logs lack that model,
    since nothing would then be found. The run's model is ignored if they name no model at all.
    """
    asked = options.model or fault.model
    if not asked:
        return []
    if matching := [name for name in logged if same_model(asked, name)]:
        return matching
    if options.model:
        have = f"they have {listed(logged)}" if logged else "name it with --column model=NAME"
        raise UsageError(f"these logs have no model {asked!r:.80}; {have}")
    if logged:
        raise UsageError(
            f"the run tested {asked!r:.80}, and these logs have {listed(logged)}; if one of those "
            "is the same model, pass it as --model"
        )
    return []


def _faulty_replicas(database: Database, fault: Fault) -> list[str]:
    """Returns the run's faulty replicas, or none if the logs have no name that the run had.

    If the logs call the replicas something else, nothing says which of them was faulty.
    """
    if not fault.faulty_replicas:
        return []
    logged = database.execute("SELECT DISTINCT replica FROM logged_requests").fetchall()
    is_shared = {*fault.faulty_replicas, *fault.sound_replicas} & {name for [name] in logged}
    return list(fault.faulty_replicas) if is_shared else []
