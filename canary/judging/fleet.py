"""The replicas that the answers name, and the other models that stood in. Each has an index."""

from canary.history.events import Experiment, Layout
from canary.judging.answers import Answers
from canary.judging.misses import TOO_WEAK
from canary.judging.reading import Answer, tally

# A header names no replica if, after so many answers, nine in ten have brought a new value.
_ANSWERS_TO_TELL, _MOSTLY_NEW = 64, 0.9
_MOST_NAMES = 256  # unless --replicas claims more


class Replica(Answers):
    def __init__(self, run: Answers, name: str, *, stands_in: bool) -> None:
        super().__init__(run.evidence)
        self._run, self.name, self.stands_in = run, name, stands_in
        self.address: str | None = None
        self.model: str | None = None
        self._chosen_controls: dict[Layout, tuple[Answer, list[Answer]]] = {}

    def index(self, answer: Answer) -> None:
        super().index(answer)
        self.address = answer.response.replica_address or self.address
        self.model = answer.response.model or self.model

    def controls_of(self, experiment: Experiment, layout: Layout) -> list[Answer]:
        everyones = self._run.controls_of(experiment, layout)
        if not everyones or not experiment.has_short_controls(layout):
            return everyones
        latest, chosen = self._chosen_controls.get(layout, (None, []))
        if latest is not everyones[-1]:
            chosen = self._choose(self.short_controls(layout), everyones)
            self._chosen_controls[layout] = everyones[-1], chosen
        return chosen

    def _choose(self, own: list[Answer], everyones: list[Answer]) -> list[Answer]:
        """Replicas share a model, and so their controls, unless this one's miss more often.

        If they miss too often to excuse anything, it is compared with the other replicas'.
        """
        own_rate = tally(own).rate
        if own_rate <= tally(everyones).rate:
            return everyones
        return own if own_rate < TOO_WEAK or self.stands_in else self._of_others(everyones)

    def peers_of(self, experiment: Experiment) -> list[Answer]:
        return [] if self.stands_in else self._of_others(self._run.trials_of(experiment))

    def _of_others(self, answers: list[Answer]) -> list[Answer]:
        return [answer for answer in answers if answer.request.id not in self.answers]

    @property
    def inexact(self) -> bool:
        return self._run.inexact

    @property
    def context(self) -> int | None:
        return self._run.context


class Fleet:
    def __init__(self, run: Answers) -> None:
        self._run = run
        options = run.evidence.start.options
        self.claimed: int = options.get("replicas", 1)
        header = options.get("replica_header")
        self.given_header: str | None = None if header == "off" else header
        self.replicas: dict[str, Replica] = {}
        self.stand_ins: dict[str, Replica] = {}
        self.header_varies = False  # it differs on nearly every request, so it names no replica
        self.named_answers = 0
        self.since_new_name = 0  # named answers since the latest replica was first seen

    def add(self, answer: Answer) -> None:
        response = answer.response
        if response.stand_in:
            name = self._name_of_stand_in(answer)
            if name not in self.stand_ins and len(self.stand_ins) < _MOST_NAMES:
                self.stand_ins[name] = Replica(self._run, name, stands_in=True)
        elif response.replica and not self.header_varies:
            self._count(response.replica)
        if member := self.member_of(answer):
            member.index(answer)

    def _count(self, name: str) -> None:
        self.named_answers += 1
        self.since_new_name += 1
        if name not in self.replicas:
            self.replicas[name] = Replica(self._run, name, stands_in=False)
            self.since_new_name = 0
        names, answers = len(self.replicas), self.named_answers
        mostly_new = answers > _ANSWERS_TO_TELL and names > _MOSTLY_NEW * answers
        if names > self.claimed and (mostly_new or names > max(_MOST_NAMES, 2 * self.claimed)):
            self.header_varies, self.replicas = True, {}

    def _name_of_stand_in(self, answer: Answer) -> str:
        response = answer.response
        return response.replica or response.model or "fallback"

    def member_of(self, answer: Answer) -> Replica | None:
        if answer.response.stand_in:
            return self.stand_ins.get(self._name_of_stand_in(answer))
        return self.replicas.get(answer.response.replica or "")

    def apart(self, answer: Answer) -> Replica | None:
        """Who gave this answer, if another could have."""
        return self.member_of(answer) if self.is_named or answer.response.stand_in else None

    @property
    def members(self) -> list[Replica]:
        return [*self.replicas.values(), *self.stand_ins.values()]

    @property
    def is_named(self) -> bool:
        """The answers name several replicas, so each is judged by itself."""
        return len(self.replicas) > 1

    @property
    def is_all_named(self) -> bool:
        return self.is_named and len(self.replicas) >= self.claimed

    @property
    def size(self) -> int:
        return max(self.claimed, len(self.replicas))

    @property
    def judged_apart(self) -> list[Replica]:
        return self.members if self.is_named else list(self.stand_ins.values())

    def share_of(self, replica: Replica) -> float:
        """The share of requests that can be counted on to reach it. Balancers have weights."""
        controls = len(replica.short_controls("quoted"))
        if controls:  # unlike long prompts, they are not routed by length or refused
            seen = controls / len(self._run.short_controls("quoted"))
        else:
            seen = len(replica.answers) / len(self._run.answers)
        return min(seen, 1 / max(1, len(self.replicas)))
