"""What to send: one file a step."""

from canary.steps.base import Step
from canary.steps.cache_sharing import CacheSharing
from canary.steps.calibrate import Calibrate
from canary.steps.cancel import Cancel
from canary.steps.crowd import Crowd
from canary.steps.depth import Depth
from canary.steps.edge import Edge
from canary.steps.ladder import Ladder
from canary.steps.lengths import Lengths
from canary.steps.overflow import Overflow
from canary.steps.plant import Plant
from canary.steps.revisit import Revisit
from canary.steps.shared_prefix import SharedPrefix
from canary.steps.soak import Soak
from canary.steps.threshold import Threshold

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
        Soak,
    )
}
