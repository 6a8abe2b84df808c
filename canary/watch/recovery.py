"""Works out the retest of a finding that was stored without one."""

from contextlib import suppress
from pathlib import Path

from canary.common.errors import UsageError
from canary.model import store
from canary.model.events import Failure, Retest
from canary.report.judged import Judged
from canary.scanning.planning.rerun import Rerun, Table, rerun_of
from canary.watch.open_finding import OpenFinding


def rerun_for(finding: OpenFinding, runs: Path, others: list[str]) -> Rerun:
    """From its run. If that is lost, from its lengths, or else from those around the edge."""
    folder = runs / Path(finding.run or "").name
    with suppress(UsageError):
        run = Judged.of(folder, store.read(folder))
        return rerun_of(run.judge, run.verdict)
    lengths, replicas = sorted(set(finding.window or ())), tuple(finding.replicas)
    around_the_edge: Table = {"kind": "overflow", "trials": finding.trials_lacking, "prove": False}
    failures = (
        Failure(before="faulty", tokens=tokens, replica=replica)
        for tokens in lengths
        for replica in replicas or [None]
    )
    return Rerun(
        start=None,
        steps=({"kind": "lengths", "tokens": lengths} if lengths else around_the_edge,),
        retest=Retest(
            run=folder.name,
            verdict=finding.verdict,
            model=None,
            failures=tuple(failures),
            replicas=replicas,
            fleet=(*replicas, *others),
        ),
    )
