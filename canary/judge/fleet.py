"""The replicas that the answers name, and the other models that stood in. Each has an index."""

from canary.judge.index import Index, misses
from canary.model.events import Experiment, Layout
from canary.model.observation import Observation

# A header names no replica if, after so many answers, nine in ten have brought a new value.
_ANSWERS_TO_TELL = 64
_MOSTLY_NEW = 0.9
_MOST_NAMES = 256  # bounds the indexes that are kept, unless --replicas claims more
_UNLIKE_THE_REST = 0.5  # a replica's rate of misses in short controls, from which they excuse none


class Replica(Index):
    """The observations of one replica, or of one model that stood in."""

    def __init__(self, run: Index, name: str, *, stands_in: bool) -> None:
        super().__init__(run.history)
        self._run = run
        self.name = name
        self.stands_in = stands_in  # it answered in place of the model that was asked for
        self.address: str | None = None
        self.model: str | None = None
        # By layout: the run's latest control when the choice was made, and the controls chosen.
        self._chosen_controls: dict[Layout, tuple[Observation, list[Observation]]] = {}

    def add(self, seen: Observation) -> None:
        """Files an observation, and keeps the latest address and model that it names."""
        super().add(seen)
        self.address = seen.response.replica_address or self.address
        self.model = seen.response.model or self.model

    def matches(self, experiment: int, layout: Layout) -> list[Observation]:
        """Returns the whole run's matched controls, which all replicas share."""
        return self._run.matches(experiment, layout)

    def shared_controls(self, layout: Layout) -> list[Observation]:
        """Returns the short controls with which this replica's trials are compared.

        `_choose` picks them, and its choice is cached until the run has a new control of this
        layout.
        """
        if not (everyones := self._run.short_controls(layout)):
            return everyones
        latest, chosen = self._chosen_controls.get(layout, (None, []))
        if latest is not everyones[-1]:
            chosen = self._choose(self.short_controls(layout), everyones)
            self._chosen_controls[layout] = everyones[-1], chosen
        return chosen

    def _choose(self, own: list[Observation], everyones: list[Observation]) -> list[Observation]:
        """Returns this replica's controls: everyone's, or its own if they miss more often.

        Replicas share a model, and so their controls. If its own lack their canary half the time,
        they would excuse anything, so it gets the other replicas'. Another model that stood in
        keeps its own.
        """
        own_rate = misses(own).rate
        if own_rate <= misses(everyones).rate:
            return everyones
        return own if own_rate < _UNLIKE_THE_REST or self.stands_in else self._of_others(everyones)

    def peers_of(self, experiment: Experiment) -> list[Observation]:
        """Returns the trials that others answered. A stand-in has no peers."""
        return [] if self.stands_in else self._of_others(self._run.trials_of(experiment))

    def _of_others(self, observations: list[Observation]) -> list[Observation]:
        """Returns those of the observations that are not this replica's."""
        return [seen for seen in observations if seen.id not in self.observations]

    @property
    def context(self) -> int | None:
        return self._run.context


class Fleet:
    """The replicas and stand-ins that a run has met, by their names."""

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
        """Files an observation under the replica that gave it, which may be new.

        An answer from a fallback or another model (a stand-in) is filed under that one instead.
        """
        response = seen.response
        if response.stand_in:
            name = self._name_of_stand_in(seen)
            if name not in self.stand_ins and len(self.stand_ins) < _MOST_NAMES:
                self.stand_ins[name] = Replica(self._run, name, stands_in=True)
        elif response.replica and not self.header_varies:
            self._note_name(response.replica)
        if member := self.member_of(seen):
            member.add(seen)

    def _note_name(self, name: str) -> None:
        """Counts an answer from the replica of this name, and adds that replica if it is new.

        If there are more names than --replicas claims, and nearly one for each answer or hundreds
        in all, the header names no replica, and all the names are dropped.
        """
        self.named_answers += 1
        self.since_new_name += 1
        if name not in self.replicas:
            self.replicas[name] = Replica(self._run, name, stands_in=False)
            self.since_new_name = 0
        names = len(self.replicas)
        answers = self.named_answers
        mostly_new = answers > _ANSWERS_TO_TELL and names > _MOSTLY_NEW * answers
        if names > self.claimed and (mostly_new or names > max(_MOST_NAMES, 2 * self.claimed)):
            self.header_varies = True
            self.replicas = {}

    def _name_of_stand_in(self, seen: Observation) -> str:
        response = seen.response
        return response.replica or response.model or "fallback"

    def member_of(self, seen: Observation) -> Replica | None:
        """Returns the replica or stand-in that gave this answer, if it is known."""
        if seen.response.stand_in:
            return self.stand_ins.get(self._name_of_stand_in(seen))
        return self.replicas.get(seen.response.replica or "")

    def separate_replica_of(self, seen: Observation) -> Replica | None:
        """Returns who gave this answer, if that one is judged by itself."""
        return self.member_of(seen) if self.is_named or seen.response.stand_in else None

    @property
    def members(self) -> list[Replica]:
        """The replicas, and then the stand-ins."""
        return [*self.replicas.values(), *self.stand_ins.values()]

    @property
    def is_named(self) -> bool:
        """Whether the answers name several replicas, so that each is judged by itself."""
        return len(self.replicas) > 1

    @property
    def is_all_named(self) -> bool:
        """Whether the answers name several replicas, and as many as --replicas claims."""
        return self.is_named and len(self.replicas) >= self.claimed

    @property
    def size(self) -> int:
        """How many replicas there are: those claimed, or those named if they are more."""
        return max(self.claimed, len(self.replicas))

    @property
    def judged_apart(self) -> list[Replica]:
        """The members with results of their own: stand-ins, and replicas if several are named."""
        return self.members if self.is_named else list(self.stand_ins.values())

    def share_of(self, replica: Replica) -> float:
        """Returns the share of requests that can be counted on to reach a replica.

        It is measured, since balancers have weights, and is never over an even share. It goes by
        the short controls or, if the replica answered none, by all requests.
        """
        controls = len(replica.short_controls("quoted"))
        if controls:  # unlike long prompts, they are not routed by length or refused
            share = controls / len(self._run.short_controls("quoted"))
        else:
            share = len(replica.observations) / len(self._run.observations)
        return min(share, 1 / max(1, len(self.replicas)))
