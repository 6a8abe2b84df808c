"""One page that opens offline. It has no script, and its policy would forbid one."""

from collections import Counter
from collections.abc import Sequence

from canary.model.events import Party
from canary.render import plot
from canary.render.judged import Judged, worst_first
from canary.render.templating import fill
from canary.text import printable

_MOST_TENANTS = 12


def render(runs: Sequence[Judged]) -> str:
    return fill("report.html", cleaned, runs=worst_first(runs), layout=plot, tenant_map=_map)


def cleaned(value: object) -> object:
    return printable(value) if type(value) is str else value


def _map(run: Judged) -> tuple[list[str], list[str], Counter[tuple[str, str]]]:
    """Senders, receivers, and how many canaries went from each to each."""

    def name(who: Party) -> str:
        return who.tenant if who.run == run.verdict.run else f"{who.tenant} ({who.run})"

    flows = Counter((name(leak.owner), name(leak.receiver)) for leak in run.leaks)
    planters = [r.tenant for r in run.history.requests.values() if r.purpose == "plant"]
    senders = list(dict.fromkeys([*(sender for sender, _ in flows), *planters]))
    receivers = list(dict.fromkeys(receiver for _, receiver in flows))
    return sorted(senders[:_MOST_TENANTS]), receivers[:_MOST_TENANTS], flows
