"""What can be true of a request: its content, its fields, and what a scheduler sees around it."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from canary.checks.lab import Lab
from canary.common.text import listed
from canary.model.call import BodyField

BULK = "bulk"  # the factor whose values take far more tokens than a short request

Names = tuple[str, ...]  # of conditions


# Under these, a sound model may not be free to quote its canary.
_MAY_BIND_THE_ANSWER = ("short-answer", "long-answer", "begun-reply", "empty-turn")
FIRST = "began-first"  # no row is drawn with it: it is for following up a neighbour's answer


class Condition(NamedTuple):
    """One value of a factor. A request that has no value of a factor is plain in that respect."""

    name: str
    factor: str
    says: str  # completes "a request ..."
    about: Literal["request", "length", "traffic"] = "request"
    kind: str = "user"  # of part, that the dialect must have a place for
    needs: str | None = None  # another condition, without which it has no meaning
    simpler: str | None = None  # what a finding may need in its place
    is_minor: bool = False  # the pass over the pairs leaves it out
    is_inert: bool = False  # it cannot change what a sound engine says
    field: BodyField | None = None  # of the body, where it is one of a dialect's

    @property
    def leaves_free_text(self) -> bool:
        """Whether it is part of a request's shape, and a model can still quote under it."""
        if self.field:
            return self.field.is_inert or self.field.leaves_free_text
        return self.about == "request" and self.name not in _MAY_BIND_THE_ANSWER


def _traffic(
    name: str, factor: str, says: str, *, minor: bool = False, simpler: str = ""
) -> Condition:
    """Returns a condition of the traffic around a request, which cannot change a sound answer."""
    return Condition(
        name, factor, says, "traffic", simpler=simpler or None, is_minor=minor, is_inert=True
    )


# A finding is shrunk in this order, so the dearest come first.
BUILT_IN = (
    Condition("long", BULK, "with a long prompt", "length", simpler="medium"),
    Condition("medium", BULK, "with a prompt of medium length", "length"),
    _traffic("after-a-flood", BULK, "after long prompts have filled the cache"),
    _traffic("after-an-overlong", BULK, "just after a prompt that was too long"),
    _traffic("beside-a-long", BULK, "beside a long prompt"),
    _traffic("in-a-throng", BULK, "among dozens of others", simpler="in-a-dozen"),
    _traffic("in-a-dozen", "beside", "among a dozen others", minor=True, simpler="in-a-crowd"),
    _traffic("in-a-crowd", "beside", "among five others", simpler="beside-another"),
    _traffic("beside-another", "beside", "beside another", minor=True),
    _traffic(FIRST, "order", "that began before the others", minor=True),
    _traffic("after-a-hang-up", "before", "just after a hang-up"),
    _traffic("after-a-hang-up-in-prefill", "before", "just after a hang-up in prefill"),
    _traffic("after-a-broken-upload", "before", "just after a broken upload", minor=True),
    _traffic("after-an-error", "before", "just after one that was refused"),
    _traffic("after-another", "before", "just after another", minor=True),
    _traffic("shared-opening", "cache", "with the opening of an earlier one"),
    _traffic("repeated", "cache", "sent a second time"),
    Condition("fills-a-page", "page", "with a prompt that fills its last page", "length"),
    Condition(
        "past-a-page", "page", "with a prompt one token past a page's end", "length", is_minor=True
    ),
    Condition("long-answer", "answer", "with room for a long answer", is_minor=True),
    Condition("short-answer", "answer", "with room for only 16 tokens"),
    Condition("image", "image", "with an image", kind="image"),
    Condition(
        "conversation", "turns", "with ten earlier messages", kind="assistant", simpler="turn"
    ),
    Condition("turn", "turns", "with an earlier turn", kind="assistant", is_minor=True),
    Condition("empty-turn", "turns", "with an empty reply in it", kind="assistant", is_minor=True),
    Condition("tool-result", "result", "with a tool's result", kind="tool-result", needs="tools"),
    Condition("tools", "tools", "with tools", kind="tool"),
    Condition("schema", "format", "with a JSON schema", kind="schema"),
    Condition("system", "instructions", "with a system prompt", kind="system"),
    Condition("developer", "instructions", "with a developer's message", kind="developer"),
    Condition("parts", "parts", "with a message of several parts", kind="text"),
    Condition("named", "speaker", "with a speaker's name", kind="name", is_minor=True),
    Condition("begun-reply", "ending", "that ends in a reply", kind="assistant", is_minor=True),
    Condition("non-ascii", "alphabet", "with characters outside ASCII"),
    Condition("sampled", "sampling", "at temperature 1"),
    Condition("unstreamed", "stream", "that is not streamed", is_inert=True),
    Condition("second-key", "account", "under the second key"),
)
_BY_NAME = {each.name: each for each in BUILT_IN}
_NEED_A_STREAM = ("after-a-hang-up",)
# For each kind of part, the condition that has the least request with one.
CONDITION_OF_PART = {
    "system": "system",
    "developer": "developer",
    "assistant": "turn",
    "tool": "tools",
    "tool-result": "tool-result",
    "text": "parts",
    "image": "image",
    "schema": "schema",
    "name": "named",
}


def is_of_a_request(name: str) -> bool:
    """Returns whether a condition concerns neither a request's length nor its traffic.

    An unknown name is a dialect's field, and so does not.
    """
    return name not in _BY_NAME or _BY_NAME[name].about == "request"


def described(names: Iterable[str]) -> str:
    """Returns the words that complete "a request ...". An unknown name is a dialect's field."""
    said = [_BY_NAME[name].says if name in _BY_NAME else f"with {name}" for name in names]
    return listed(said[::-1], most=len(said)) if said else "that is plain"


class Conditions(dict[str, Condition]):
    """The conditions that this API has a place for, and that the options leave open."""

    @classmethod
    def of(cls, lab: Lab) -> "Conditions":
        """Returns the built-in conditions and the dialect's fields that this lab can send."""
        fields = (each for each in lab.dialect.fields if not _is_set_by(lab, each))
        candidates = [*BUILT_IN, *map(_of_a_field, fields)]
        possible = {each.name: each for each in candidates if _is_possible(lab, each)}
        usable = (each for each in possible.values() if not each.needs or each.needs in possible)
        return cls({each.name: each for each in usable})

    def ordered(self, names: Iterable[str]) -> Names:
        """Returns these conditions and those that they need, in the order of this table.

        Conditions with the same `factor` exclude each other, so only the last in `names` is kept.
        """
        chosen = {self[name].factor: name for name in names}
        for needed in [self[name].needs for name in chosen.values()]:
            if needed:
                chosen[self[needed].factor] = needed
        wanted = set(chosen.values())
        return tuple(name for name in self if name in wanted)

    def without(self, names: Names, unwanted: Iterable[str]) -> Names:
        """Returns `names` without the unwanted conditions, and without those that need one."""
        gone = set(unwanted)
        return tuple(name for name in names if not gone & {name, self[name].needs})

    def of_the_request(self, names: Names) -> Names:
        """Returns those of the conditions that concern neither its length nor its traffic."""
        return tuple(filter(is_of_a_request, names))


def _of_a_field(field: BodyField) -> Condition:
    """Returns the condition that a request has this optional field of the API."""
    return Condition(
        field.name,
        field.factor or field.name,
        f"with {field.name}",
        needs=field.needs,
        simpler=field.factor if field.factor != field.name else None,
        is_minor=field.is_minor,
        is_inert=field.is_inert,
        field=field,
    )


def _is_set_by(lab: Lab, field: BodyField) -> bool:
    """Returns whether --body sets this field, other than to an object that can be merged.

    Such a value may pick a route or name a user, so it is never replaced.
    """
    return any(not isinstance(lab.options.body.get(name, {}), dict) for name in field.body)


def _is_possible(lab: Lab, condition: Condition) -> bool:
    """Returns whether the API and the run's options let a request meet this condition.

    One about the end of a KV page needs an exact length, and so token counts that do not vary.
    """
    if condition.factor == "stream" or condition.name in _NEED_A_STREAM:
        return lab.streams and not (lab.only_streams and condition.name == "unstreamed")
    if condition.factor == "page":
        return lab.counts_tokens and not lab.prompts.jitter
    if condition.factor == "account":
        return lab.accounts > 1
    return condition.kind in lab.dialect.kinds
