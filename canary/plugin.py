"""What a check or a dialect of another package builds on. These names are public API."""

from canary.checks.base import Check
from canary.checks.symptoms import FAILED, MISSED
from canary.dialects.base import Dialect, Generation
from canary.judge.claim import Symptom
from canary.model.call import BodyField, Call, Part
from canary.model.finding import Code
from canary.model.observation import Observation
from canary.sending.lab import Lab
from canary.wire.reply import Reply

__all__ = [
    "FAILED",
    "MISSED",
    "BodyField",
    "Call",
    "Check",
    "Code",
    "Dialect",
    "Generation",
    "Lab",
    "Observation",
    "Part",
    "Reply",
    "Symptom",
]
