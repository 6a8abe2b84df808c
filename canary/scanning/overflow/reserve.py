"""Keeps a search from spending the tokens that it would take to decide or prove what it finds."""

from canary.checks.engine_size import SHORT_REQUEST
from canary.judge import limits
from canary.judge.comparison import CONTROLS_TO_DECIDE
from canary.judge.stats import FEWEST_EVENTS
from canary.model.events import QUOTING, Layout
from canary.scanning.sending.budget import most_tokens
from canary.scanning.sending.session import Session

# The trials to allow for, where a miss must also be told from the model's own.
_MISSES_WITH_THE_OPEN_QUESTION = FEWEST_EVENTS + 2
_MOST_FOR_CONTROLS = 0.25  # of the remaining budget: the most that is kept from the trials
_CHEAP = 1 / 6  # of the remaining budget: a request that takes no more may go without a reserve


def _left_for_trials(session: Session) -> float:
    """Returns the tokens that remain, less those for the controls that decide a miss."""
    run = session.run
    controls = CONTROLS_TO_DECIDE * (most_tokens(run, run.short) + run.output_limit_at(run.short))
    return session.remaining - min(controls, _MOST_FOR_CONTROLS * session.remaining)


def _longest_for(session: Session, trials: int) -> int:
    """Returns the longest length at which the budget pays for so many trials."""
    run = session.run
    for_each_prompt = _left_for_trials(session) / trials - run.output_limit_at(run.edge)
    # A prompt may be charged more than its length. The ratio is taken from a short request.
    return max(0, int(for_each_prompt * SHORT_REQUEST / most_tokens(run, SHORT_REQUEST)))


def is_cheap(session: Session, tokens: int) -> bool:
    """Returns whether so many tokens of prompt take only a small share of the remaining budget."""
    return most_tokens(session.run, tokens) <= _CHEAP * session.remaining


def longest_to_decide(session: Session, after: int = 0) -> int:
    """Returns the longest prompt whose miss could become a finding, once `after` more are spent."""
    return _longest_for(session, FEWEST_EVENTS) - after // FEWEST_EVENTS


def layout_for(session: Session, tokens: int) -> Layout | None:
    """Returns "quoted" if the budget is too tight for a harder question at this length, or None.

    A question that does not quote the canary may be missed by the model itself, and ruling that out
    takes more trials. It stays just under a stated limit, since it shows more, and where the budget
    could decide neither kind.
    """
    if any(tokens == under for under, _ in limits.brackets(session.run)):
        return None
    is_tight = tokens > _longest_for(session, _MISSES_WITH_THE_OPEN_QUESTION)
    return "quoted" if is_tight and tokens <= longest_to_decide(session) else None


def leaves_too_little_to_prove_a_leak(session: Session, tokens: int) -> bool:
    """Returns whether a trial of this length would leave too little budget to prove a leak.

    It applies once the shortest unread length has had an answer without its canary. Filling the KV
    cache with canaries and retesting that length then matter more than a finer search.
    """
    run = session.run
    beyond = run.beyond
    if not beyond or not any(trial.missed for trial in run.at_length(beyond)):
        return False
    proof = limits.COVER * (run.context or beyond) + most_tokens(run, beyond)
    return _left_for_trials(session) - most_tokens(run, tokens) < proof


def would_cost_the_finding(session: Session, baseline: int, tokens: int) -> bool:
    """Returns whether timing a prompt of length `baseline` would leave too little for a finding.

    A finding takes `FEWEST_EVENTS` answers without their canary. It is True only if every trial at
    `tokens` lacked a quoted canary, and the budget pays for the rest but not for the timing too,
    which may decide nothing.
    """
    trials = session.run.at_length(tokens)
    if not trials or not all(each.missed and each.request.layout in QUOTING for each in trials):
        return False
    owed = (FEWEST_EVENTS - len(trials)) * most_tokens(session.run, tokens)
    can_be_paid = 0 < owed <= session.remaining
    return can_be_paid and session.remaining < owed + baseline
