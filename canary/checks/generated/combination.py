"""The `combination` check: one row of generated traffic, as an experiment with controls."""

from typing import Annotated

from canary.checks.full_check import FullCheck
from canary.checks.generated.conditions import Conditions, Names
from canary.checks.generated.rows import Row, RowSender, came_about
from canary.checks.lab import Lab
from canary.checks.symptoms import FAILED, MISSED
from canary.common.text import listed
from canary.config.units import OneOrMany, Tokens
from canary.judge.logic import Symptom
from canary.judge.reasons import Reason, WhyUntested
from canary.judge.results import FollowUp
from canary.model.observation import Observation


class Combination(FullCheck):
    """One combination of the conditions that `soak` draws from, as it gives for a finding."""

    name = "combination"
    trigger = "all of its conditions"
    usual_trials = 12
    usual_tenants = 1
    may_be_left_out = False
    mixes_stream_modes = True
    uses_markers = False

    conditions: Annotated[Names, OneOrMany] = ()
    others: Annotated[Names, OneOrMany] = ()  # those of the requests beside it and before it
    tokens: Tokens | None = None  # of its long prompt
    added: int | None = None  # tokens, by the engine's template, as last measured
    refused: Annotated[Names, OneOrMany] = ()  # those of a request that the API turns down
    unread: bool = False  # they leave the model no way to say its canary

    @classmethod
    def of(cls, row: Row, sender: RowSender, *, unread: bool = False) -> "Combination":
        """Returns the check that repeats this row, which is one test case of generated traffic.

        It keeps what `sender` has learned: the tokens that the template adds, and a request that
        the API refuses. With `unread`, answers need not hold their canary.
        """
        fields = {
            "conditions": row.conditions,
            "others": row.others,
            "tokens": row.tokens,
            "added": sender.composer.added.get(sender.composer.shape_of(row.conditions)),
            "refused": sender.refused if "after-an-error" in row.conditions else (),
            "unread": unread,
        }
        return cls.model_validate({name: value for name, value in fields.items() if value})

    @classmethod
    def family(cls) -> str:
        return "generated traffic"

    @property
    def row(self) -> Row:
        return Row(self.conditions, self.others, self.tokens or 0)

    @property
    def label(self) -> str:
        how = ", for foreign canaries and errors alone" if self.unread else ""
        return f"{self.row}{how}"

    @property
    def needs_edge(self) -> bool:
        return self.tokens is not None

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        return (FAILED,) if self.unread else (MISSED, FAILED)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        """Returns why a condition is not allowed here, or its controls fail, or None."""
        named = {*self.conditions, *self.others, *self.refused}
        if unknown := sorted(named - Conditions.of(lab).keys()):
            cause = f"this API and these options do not allow {listed(unknown)}"
            return Reason(cause, "Use the URL, the keys and the options that found the fault.")
        return await self.why_controls_fail(lab, self.label)

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends its test case `follow_up.count` times, each with the traffic that it names.

        The keys take turns, so that a leak can cross accounts. Until the tokens that the template
        adds are measured again, the saved number is assumed.
        """
        sender = RowSender(lab, Conditions.of(lab), self.refused)
        if self.added is not None:
            sender.composer.assumed[sender.composer.shape_of(self.conditions)] = self.added
        for _ in range(follow_up.count):
            await sender.send(self.row, lab.turn(), expects="anything" if self.unread else "canary")

    def triggered(self, seen: Observation) -> bool:
        return all(came_about(name, seen) for name in self.conditions)
