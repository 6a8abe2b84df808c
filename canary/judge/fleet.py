"""The replicas that the answers name, and the other models that stood in. Each has an index."""

from canary.judge.index import Index, misses
from canary.model.events import Experiment, Layout
from canary.model.observation import Observation

# A header names no replica if, after so many answers, nine in ten have brought a new value.
_ANSWERS_TO_TELL, _MOSTLY_NEW = 64, 0.9
_MOST_NAMES = 256  # unless --replicas claims more
_UNLIKE_THE_REST = 0.5  # a replica's rate of misses in short controls


class Replica(Index):
    def __init__(self, run: Index, name: str, *, stands_in: bool) -> None:
        super().__init__(run.history)
        self._run, self.name, self.stands_in = run, name, stands_in
        self.address: str | None = None
        self.model: str | None = None
        self._chosen_controls: dict[Layout, tuple[Observation, list[Observation]]] = {}

    def add(self, seen: Observation) -> None:
        super().add(seen)
        self.address = seen.response.replica_address or self.address
        self.model = seen.response.model or self.model

    def matches(self, experiment: int, layout: Layout) -> list[Observation]:
        return self._run.matches(experiment, layout)

    def shared_controls(self, layout: Layout) -> list[Observation]:
        if not (everyones := self._run.short_controls(layout)):
            return everyones
        latest, chosen = self._chosen_controls.get(layout, (None, []))
        if latest is not everyones[-1]:
            chosen = self._choose(self.short_controls(layout), everyones)
            self._chosen_controls[layout] = everyones[-1], chosen
        return chosen

    def _choose(self, own: list[Observation], everyones: list[Observation]) -> list[Observation]:
        """Replicas share a model, and so their controls, unless this one's miss more often.

        If they miss too often to explain anything, it is compared with the other replicas'.
        """
        own_rate = misses(own).rate
        if own_rate <= misses(everyones).rate:
            return everyones
        return own if own_rate < _UNLIKE_THE_REST or self.stands_in else self._of_others(everyones)

    def peers_of(self, experiment: Experiment) -> list[Observation]:
        return [] if self.stands_in else self._of_others(self._run.trials_of(experiment))

    def _of_others(self, observations: list[Observation]) -> list[Observation]:
        return [seen for seen in observations if seen.id not in self.observations]

    @property
    def context(self) -> int | None:
        return self._run.context


class Fleet:
    def __init__(self, run: Index) -> None:
        self._run = run
        options = run.history.start.options
        self.claimed: int = options.get("replicas", 1)
        header = options.get("replica_header")
        self.given_header: str | None = None if header == "off" else header
        self.replicas: dict[str, Replica] = {}
        self.stand_ins: dict[str, Replica] = {}
        self.header_varies = False  # it differs on nearly every request, so it names no replica
        self.named_answers = 0
        self.since_new_name = 0  # named answers since the latest replica was first seen

    def add(self, seen: Observation) -> None:
        response = seen.response
        if response.stand_in:
            name = self._name_of_stand_in(seen)
            if name not in self.stand_ins and len(self.stand_ins) < _MOST_NAMES:
                self.stand_ins[name] = Replica(self._run, name, stands_in=True)
        elif response.replica and not self.header_varies:
            self._count(response.replica)
        if member := self.member_of(seen):
            member.add(seen)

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

    def _name_of_stand_in(self, seen: Observation) -> str:
        response = seen.response
        return response.replica or response.model or "fallback"

    def member_of(self, seen: Observation) -> Replica | None:
        if seen.response.stand_in:
            return self.stand_ins.get(self._name_of_stand_in(seen))
        return self.replicas.get(seen.response.replica or "")

    def apart(self, seen: Observation) -> Replica | None:
        """Who gave this answer, if another could have."""
        return self.member_of(seen) if self.is_named or seen.response.stand_in else None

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
            share = controls / len(self._run.short_controls("quoted"))
        else:
            share = len(replica.observations) / len(self._run.observations)
        return min(share, 1 / max(1, len(self.replicas)))
