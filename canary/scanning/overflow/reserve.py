"""Keeps a search from spending the tokens that it would take to settle or prove what it finds."""

from canary.checks.engine_size import SHORT_REQUEST
from canary.judge import limits
from canary.judge.comparison import CONTROLS_TO_DECIDE
from canary.judge.stats import FEWEST_EVENTS
from canary.model.events import QUOTING, Layout
from canary.scanning.sending.budget import most_tokens
from canary.scanning.sending.session import Session

_MISSES_WITH_THE_OPEN_QUESTION = FEWEST_EVENTS + 2
_MOST_FOR_CONTROLS = 0.25  # of what is left
_CHEAP = 1 / 6  # of what is left


def _left_for_probes(session: Session) -> float:
    run = session.run
    controls = CONTROLS_TO_DECIDE * (most_tokens(run, run.short) + run.output_limit_at(run.short))
    return session.remaining - min(controls, _MOST_FOR_CONTROLS * session.remaining)


def _longest_for(session: Session, probes: int) -> int:
    run = session.run
    output_limit = _left_for_probes(session) / probes - run.output_limit_at(run.edge)
    return max(0, int(output_limit * SHORT_REQUEST / most_tokens(run, SHORT_REQUEST)))


def is_cheap(session: Session, tokens: int) -> bool:
    return most_tokens(session.run, tokens) <= _CHEAP * session.remaining


def longest_to_settle(session: Session, after: int = 0) -> int:
    """The longest prompt whose miss could become a finding, with `after` more tokens spent."""
    return _longest_for(session, FEWEST_EVENTS) - after // FEWEST_EVENTS


def layout_for(session: Session, tokens: int) -> Layout | None:
    """A miss of the open question may be the model's, and a tight budget cannot find that out.

    The open question stays where a hint says that the prompt fits, since it shows more.
    """
    if any(tokens == under for under, _ in limits.brackets(session.run)):
        return None
    is_tight = tokens > _longest_for(session, _MISSES_WITH_THE_OPEN_QUESTION)
    return "quoted" if is_tight and tokens <= longest_to_settle(session) else None


def would_cost_the_proof(session: Session, tokens: int) -> bool:
    """Once a length has missed, planting and probing it matter more than its exact edge."""
    run, beyond = session.run, session.run.beyond
    if not beyond or not any(probe.missed for probe in run.at_length(beyond)):
        return False
    proof = limits.COVER * (run.context or beyond) + most_tokens(run, beyond)
    return _left_for_probes(session) - most_tokens(run, tokens) < proof


def would_cost_the_finding(session: Session, baseline: int, tokens: int) -> bool:
    """Timing `baseline` again may settle nothing, where the misses still owed at `tokens` would."""
    probes = session.run.at_length(tokens)
    if not probes or not all(p.missed and p.request.layout in QUOTING for p in probes):
        return False
    owed = (FEWEST_EVENTS - len(probes)) * most_tokens(session.run, tokens)
    return 0 < owed <= session.remaining < owed + baseline
