"""What to send: one file a step."""

from canary.steps.base import Step
from canary.steps.burst import Burst
from canary.steps.cache_sharing import CacheSharing
from canary.steps.calibrate import Calibrate
from canary.steps.cancel import Cancel
from canary.steps.crowd import Crowd
from canary.steps.depth import Depth
from canary.steps.donors import Donors
from canary.steps.edge import Edge
from canary.steps.ladder import Ladder
from canary.steps.lengths import Lengths
from canary.steps.overflow import Overflow
from canary.steps.pairs import Pairs
from canary.steps.plant import Plant
from canary.steps.repeat import Repeat
from canary.steps.replay import Replay
from canary.steps.retry import Retry
from canary.steps.revisit import Revisit
from canary.steps.shared_prefix import SharedPrefix
from canary.steps.soak import Soak
from canary.steps.threshold import Threshold
from canary.steps.variants import Variants

STEPS: dict[str, type[Step]] = {
    step.kind: step
    for step in (
        Calibrate,
        Edge,
        Plant,
        Overflow,
        Lengths,
        Ladder,
        Threshold,
        Crowd,
        Revisit,
        Cancel,
        SharedPrefix,
        Depth,
        CacheSharing,
        Burst,
        Repeat,
        Retry,
        Donors,
        Replay,
        Variants,
        Pairs,
        Soak,
    )
}
