"""The flows on a Prefect server whose database is PostgreSQL."""

import os
import subprocess
import uuid
from urllib.parse import urlencode

import psycopg
import pytest
from databases import get_postgres_parameters
from helpers import (
    CLI_EXECUTABLE,
    get_event_payloads,
    get_last_tasks,
    make_mixed_table,
    start_prefect_server,
    wait_until,
)


@pytest.fixture
def database_parameters():
    parameters, name = get_postgres_parameters(), f"prefect_{uuid.uuid4().hex}"
    with psycopg.connect(**parameters, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        yield parameters | {"dbname": name}
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def test_runs_events_and_artifacts_are_recorded(database_parameters, tmp_path):
    def run_command(command):
        """Use a new process, since Prefect's background workers in this one belong to the suite's server."""
        environment = os.environ | {"PREFECT_API_URL": url}
        subprocess.run([CLI_EXECUTABLE, *command.split()], cwd=tmp_path, env=environment, check=True)

    make_mixed_table().to_parquet(tmp_path / "shops.parquet")
    make_mixed_table(50, seed=1).to_parquet(tmp_path / "batch.parquet")
    query = urlencode({key: value for key, value in database_parameters.items() if key != "dbname"})
    database_url = f"postgresql+asyncpg:///{database_parameters['dbname']}?{query}"
    with start_prefect_server(tmp_path, {"PREFECT_SERVER_DATABASE_CONNECTION_URL": database_url}) as url:
        run_command("retrain shops.parquet --outcome y --name shops --store store")
        assert get_last_tasks(url)
        run_command("prepare batch.parquet --plan shops --out out.csv --store store")
        (payload,) = wait_until(lambda: get_event_payloads(url, "crossframe.plan.promoted", "shops"))
    assert payload["version"] == 1
    with psycopg.connect(**database_parameters) as connection:
        assert connection.execute("SELECT state_type::text FROM flow_run").fetchall() == [("COMPLETED",)] * 2
        assert ("shops-status",) in connection.execute("SELECT key FROM artifact").fetchall()
