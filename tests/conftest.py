import gc
import os
import tempfile

from crossframe.deployments.environment import NO_TELEMETRY

# Prefect reads these when it is first imported.
for name in [name for name in os.environ if name.startswith("PREFECT_")]:
    del os.environ[name]
# The tests start hundreds of processes, each of which would otherwise recompile the package.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
HOME = tempfile.TemporaryDirectory(prefix="crossframe-tests-")
os.environ |= NO_TELEMETRY | {"PREFECT_HOME": HOME.name, "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL"}

import pytest  # noqa: E402
from helpers import GC_THRESHOLD, ROOT, make_mixed_table, start_prefect_server  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
gc.set_threshold(GC_THRESHOLD)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """The system tests often wait for timers, so more workers than cores finish sooner."""
    return os.process_cpu_count() + 1


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each test by its directory, so that no marker can be forgotten."""
    markers = {"unit": [], "flows": ["server"], "system": ["server", "slow"]}
    for item in items:
        if item.path.is_relative_to(ROOT / "tests"):
            directory = item.path.relative_to(ROOT / "tests").parts[0]
            assert markers[directory] or "server" not in item.fixturenames, f"{item.nodeid} belongs in tests/flows"
            for marker in markers[directory]:
                item.add_marker(marker)


@pytest.fixture(scope="session")
def server_url():
    with start_prefect_server(HOME.name) as url:
        yield url
        from prefect.logging.handlers import APILogHandler

        APILogHandler().flush()


@pytest.fixture
def server(server_url, monkeypatch):
    """Point this process, and those it starts, at the suite's Prefect server."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    monkeypatch.setenv("PREFECT_API_URL", server_url)
    with temporary_settings({PREFECT_API_URL: server_url}):
        yield server_url


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def retrain(store, server):
    from crossframe import flows

    return lambda table, name="plan", **settings: flows.retrain(table, "y", name=name, store=store, **settings)


@pytest.fixture
def data(tmp_path):
    make_mixed_table().to_parquet(tmp_path / "data.parquet")
    return tmp_path / "data.parquet"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command line in this process, and return what it printed."""
    from crossframe.deployments.cli import main

    monkeypatch.chdir(tmp_path)

    def run_command(command, status=0):
        actual_status, (out, errors) = main(command.split()), capsys.readouterr()
        assert actual_status == status, errors
        return errors if status else out

    return run_command
