"""Runs the command line in a process that has its imports done, which are most of its cost."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

from canary.cli import main
from support import draws

_FORKING = multiprocessing.get_context("forkserver")
_FORKING.set_forkserver_preload(
    [f"canary.{name}" for name in ("api", "auditing.api", "cli.attended", "watch.schedule")]
)


def run_forked(arguments, timeout):
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        seed = draws.seed_for_another_process()
        process = _FORKING.Process(target=_main, args=(arguments, dict(os.environ), outputs, seed))
        process.start()
        process.join(timeout)
        if process.is_alive():
            process.kill()
            raise TimeoutError(f"canary {arguments[0]} did not end")
        return CompletedProcess(arguments, process.exitcode, *map(Path.read_text, outputs))


def _main(arguments, environment, outputs, seed):
    draws.seed(seed)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # so that TMPDIR is read afresh
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["canary", *arguments]
    main()
