"""The checks that send nothing, and look at every answer of every run.

Each is a `Monitor`, in a file with the codes that it reports. The run's index shows it every
observation. The rule then asks it for alarms, which fail an experiment, and for anomalies, which
keep one undecided until they recur or are cleared. Last, the verdict asks for its review of the
whole run.
"""

from canary.judge.logic import Monitor
from canary.judge.monitors.lasting import LastingChanges
from canary.judge.monitors.leaks import Leaks
from canary.judge.monitors.lockouts import Lockouts
from canary.judge.monitors.objects import SharedObjects
from canary.judge.monitors.refusals import Refusals
from canary.judge.monitors.replays import Replays
from canary.judge.monitors.reviews import Expectation, ReplicaNames, Unconfirmed
from canary.judge.monitors.speed import Speed
from canary.judge.monitors.token_count import TokenCount

# Of two findings that are as grave, the earlier one's gives the verdict its reason.
MONITORS: tuple[type[Monitor], ...] = (
    Leaks,
    Replays,
    SharedObjects,
    TokenCount,
    Speed,
    Lockouts,
    LastingChanges,
    Refusals,
    ReplicaNames,
    Expectation,
    Unconfirmed,
)
