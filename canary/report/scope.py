"""What a run tested, how rare a fault it could have missed, and what would test more."""

from collections.abc import Iterator, Sequence

from canary.common import plugins
from canary.common.text import counted, listed, percent
from canary.config.options import DEFAULT_PROBE
from canary.judge import coverage, installed, retest
from canary.judge.coverage import Coverage, caps_met
from canary.model.events import GENERATE, Obstacle
from canary.report.judged import Judged
from canary.scanning.planning.probe import families_of

_OPTIONS = {
    "your own request": "--request FILE",
    "variants": "--variant",
}
_MOST_SHAPES = 2  # that a screen names
_NOT_WORTH_NAMING = ("plain",)


def tested(run: Judged) -> Iterator[str]:
    sound = [row for row in run.verdict.coverage if row.status in ("sound", "accepted")]
    said = [_lengths(run, [row for row in sound if row.tokens])]
    topics = list(dict.fromkeys(installed.topic_of(row.family) for row in sound if not row.tokens))
    if topics:
        names = listed(topics, most=len(topics))
        said.append(f"Also {names}." if said[0] else f"{names[0].upper()}{names[1:]}.")
    said += [
        f"That met {each.shares}."
        for each in run.verdict.generated[-1:]
        if "generated traffic" in topics
    ]
    if run.history.start.options.get("echo_only"):
        said.append("This shows only that each prompt's last line was read (--echo-only).")
    said.append(_shortest_loss(run))
    yield from filter(None, [" ".join(filter(None, said)), _power(sound)])


def _shortest_loss(run: Judged) -> str:
    """Says what the markers would have shown, or what is missed without them."""
    if seen := run.verdict.sensitivity:
        return f"Any {seen.span:,} lost tokens in a row would show, up to {seen.up_to:,} tokens."
    listing = run.history.listing
    if not listing or (listing.markers and not listing.longest):
        return ""
    why = "The budget had no room for" if listing.is_untried else "The model cannot list"
    return f"{why} markers, so under a third of a prompt could be lost unseen."


def _lengths(run: Judged, rows: list[Coverage]) -> str:
    read = [row.tokens or 0 for row in rows if "read" in row.outcomes]
    refused = [row.tokens or 0 for row in rows if "refused" in row.outcomes]
    if read and refused:
        return (
            f"Prompts of {_span(read)} tokens were read, and of {_span(refused)} rightly refused."
        )
    how = "read" if read else "rightly refused"
    return f"Prompts of {_span(read or refused)} tokens were {how}." if read or refused else ""


def _span(lengths: list[int]) -> str:
    return f"{min(lengths):,}" + f" to {max(lengths):,}" * (max(lengths) > min(lengths))


def _power(sound: list[Coverage]) -> str:
    """At the length that got the most trials, and in the weakest of the other experiments."""
    lengths = [(row.sees, -row.tokens) for row in sound if row.tokens and row.sees]
    weakest = max((row.sees for row in sound if row.sees and not row.tokens), default=0)
    clauses = [
        f"under {percent(rate)} of requests at {-tokens:,} tokens"
        for rate, tokens in sorted(lengths)[:1]
    ]
    if weakest:
        clauses.append(
            f"under {percent(weakest)} {'in' if clauses else 'of requests in'} the weakest check"
        )
    said = f"A fault could be missed if it strikes {', or '.join(clauses)}."
    return f"{said} More --trials find rarer ones." * bool(clauses)


def not_tested(run: Judged) -> list[str]:
    """The gravest first, each with the option that would test it."""
    history, verdict, start = run.history, run.verdict, run.history.start
    gaps = list(plugins.broken())
    if absent := retest.absent_replicas(run.judge.run):
        gaps.append(f"the faulty {listed(absent, most=2)}, which no longer answers (its own URL)")
    gaps += _topics_held_back(run, "budget", "a larger --budget")
    gaps += _named(start.skipped, "--skip")
    gaps += _topics_held_back(run, "option", "ruled out by an option; -v")
    gaps += caps_met(run.judge)
    gaps += [
        f"whether the model or the engine spoilt some answers to {experiment.label} (-v)"
        for experiment, doubts in run.judge.doubts()
        if any(doubt.is_put_down_to_the_model for doubt in doubts)
    ][:_MOST_SHAPES]
    gaps += [gap for each in verdict.generated for gap in each.gaps]
    has_lengths = any(row.tokens for row in verdict.coverage)
    if start.op == GENERATE:
        if not has_lengths and "overflow" not in start.skipped:
            gaps.append("long prompts (--probe overflow)")
        gaps += ["a second account (--key-env twice)"] * (start.accounts == 1)
    gaps += [] if verdict.replicas else ["other replicas (--replicas, --replica-header)"]
    gaps += _absent(run)
    if has_lengths or not history.streams:
        gaps += [
            "unstreamed long prompts (--no-stream)" if history.streams else "streams (--stream)"
        ] * (start.op == GENERATE)
    unable = [skip for skip in history.skipped if not skip.obstacle]
    not_applicable = {each.name for each in verdict.checks if each.end == "not applicable"}
    wholly = [history.steps[s.step] for s in unable if history.steps[s.step] in not_applicable]
    gaps += _named(wholly, "the API or the model could not; -v")
    unable = [skip for skip in unable if history.steps[skip.step] not in wholly]
    if cases := len(unable) + sum(len(each.refused) for each in verdict.generated):
        gaps.append(f"{counted(cases, 'case')} that the API or the model could not do (-v)")
    return gaps


def _topics_held_back(run: Judged, obstacle: Obstacle, remark: str) -> list[str]:
    history = run.history
    steps = [history.steps[skip.step] for skip in history.skipped if skip.obstacle == obstacle]
    return _named(steps, remark)


def _named(steps: Sequence[str], remark: str) -> list[str]:
    """Returns one entry of the list of gaps for all these steps, or none if there are none."""
    names = list(dict.fromkeys(filter(None, map(installed.topic_of_step, steps))))
    return [f"{listed(names, most=len(names))} ({remark})"] if names else []


def _absent(run: Judged) -> list[str]:
    by_option: dict[str, list[str]] = {}
    by_default = families_of(DEFAULT_PROBE)
    for family in coverage.absent_families(run.history):
        if family not in (*_NOT_WORTH_NAMING, "overflow"):
            probe = DEFAULT_PROBE if family in by_default else "full"
            option = _OPTIONS.get(family, f"--probe {probe}")
            by_option.setdefault(option, []).append(installed.topic_of(family))
    return [f"{listed(topics, most=3)} ({option})" for option, topics in by_option.items()]
