"""The checks that send nothing, and look at every answer of every run. One file each."""

from canary.judge.claim import Monitor
from canary.monitors.lasting import LastingChanges
from canary.monitors.leaks import Leaks
from canary.monitors.lockouts import Lockouts
from canary.monitors.objects import SharedObjects
from canary.monitors.refusals import Refusals
from canary.monitors.replays import Replays
from canary.monitors.reviews import Expectation, ReplicaNames, Unconfirmed
from canary.monitors.speed import Speed
from canary.monitors.token_count import TokenCount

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
