"""What a check or a dialect of another package builds on. These names are public API."""

from canary.checks.base import Check
from canary.checks.lab import Lab
from canary.checks.symptoms import FAILED, MISSED
from canary.client.dialects.base import Dialect, Generation
from canary.client.reply import Reply
from canary.judge.logic import Symptom
from canary.model.call import BodyField, Call, Part
from canary.model.finding import Code
from canary.model.observation import Observation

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
