import gc
import os
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing import forkserver

import pytest
from hypothesis import HealthCheck, settings
from support import draws
from support.engines import SMALL
from support.mock import mocking

import canary
from canary.engine.server import serving

pytest_plugins = ["pytester"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--skip-slow", action="store_true", help="Skip the tests marked as slow.")
    parser.addoption("--draws", default="1", help="Seed the scans' random draws with this.")


def pytest_collection_finish():
    """Keeps the garbage collector off the imported modules, and calls it less often."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.config.getoption("--skip-slow") and item.get_closest_marker("slow"):
        pytest.skip("a long scenario; `make test SLOW=1` runs it, and so does .ci/run")


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    """Seeds a fixture that tests share by its own name, whichever test is the first to need it."""
    if fixturedef.scope != "function":
        draws.seed(f"{request.config.getoption('--draws')} {fixturedef.argname}")


@pytest.fixture(scope="session", autouse=True)
def _fork_server():
    """Started before any test can change the environment or the temporary folder."""
    forkserver.ensure_running()


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("canary.scanning.sending.bystanders.LONGEST_LOCK", 3)
    draws.seed(f"{request.config.getoption('--draws')} {request.node.nodeid}")
    for name in list(os.environ):
        is_a_login = name == "CANARY_API_KEY" or name.startswith("AWS_")
        if is_a_login or name == "SSL_CERT_FILE" or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "aws"))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))  # trusts nobody, and loads no bundle


@pytest.fixture
def no_wait_for_storing(monkeypatch):
    """For servers that store a response before they send it."""
    monkeypatch.setattr("canary.checks.lab.STORING_SECONDS", 0)


@pytest.fixture
def engine():
    """Starts a small bundled engine: `engine("stale-pages", habits=["no-usage"])`."""
    with ExitStack() as stack:

        def start(*faults, base=SMALL, **changes):
            sets = {k: frozenset(v) if isinstance(v, list) else v for k, v in changes.items()}
            assert base.seed is not None
            return stack.enter_context(serving(replace(base, faults=frozenset(faults), **sets)))

        yield start


@pytest.fixture
def mock():
    """Starts a server that shares no code with the bundled engine; see `support.mock`."""
    with ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(mocking(*args, **kwargs))


@pytest.fixture
def webhook(mock):
    return mock(lambda call: call.reply(200, "ok"))


@pytest.fixture
def start():
    started = []

    def launch(*command):
        started.append(subprocess.Popen([*map(str, command)], stderr=subprocess.DEVNULL))
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def two_keys(monkeypatch):
    monkeypatch.setenv("KEY_A", "sk-first-0123456789")
    monkeypatch.setenv("KEY_B", "sk-second-0123456789")
    return ["KEY_A", "KEY_B"]


@pytest.fixture(scope="session")
def leak_run(tmp_path_factory):
    with serving(replace(SMALL, faults=frozenset({"stale-pages"}))) as server:
        return canary.scan(server.url, out=tmp_path_factory.mktemp("leak"))


@pytest.fixture
def aws_credentials(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIAEXAMPLE0123456789")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wJalrXUtnFEMI0example0secret0123456789")
