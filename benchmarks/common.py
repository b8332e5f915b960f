"""What the benchmarks share: synthetic tables, real tables, timing, and peer subprocesses."""

import json
import os
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from crossframe.deployments.environment import NO_TELEMETRY, QUIET_TERMINAL

MILLION = 1_000_000
VTREAT_CODERS = ["clean", "missing", "indicator", "prevalence", "impact", "deviation"]
LEVELS = (5, 10, 30, 100, 300, 1_000, 3_000, 10_000, 30_000, 100_000)


def make_standard_table(rows, text=10, numbers=10, seed=0):
    """Zipf-like text columns of 5 to 100,000 levels, numbers with 5% missing, and a numeric outcome y."""
    effects, rng = np.random.default_rng(12345), np.random.default_rng(seed)
    columns, y = {}, rng.normal(size=rows)
    for index in range(text):
        levels = LEVELS[index % len(LEVELS)]
        probabilities = 1 / np.arange(1, levels + 1)
        codes = rng.choice(levels, rows, p=probabilities / probabilities.sum())
        columns[f"text{index}"] = pa.array([f"level{level}" for level in range(levels)]).take(codes).to_pandas()
        y += effects.normal(0, 0.3, levels)[codes]
    for index in range(numbers):
        values = rng.normal(size=rows)
        y += 0.2 * (values if index % 2 else np.abs(values))
        columns[f"number{index}"] = np.where(rng.random(rows) < 0.05, np.nan, values)
    return pd.DataFrame(columns | {"y": y})


def iter_real_tables(directory, only=None, subdirectories=()):
    """Yield the manifest entry and the frame of each table in `directory` and in its `subdirectories`."""
    for path in (Path(directory, name) for name in (".", *subdirectories)):
        for entry in json.loads((path / "manifest.json").read_text()):
            if not only or entry["name"] in only:
                yield entry, pd.read_parquet(path / f"{entry['name']}.parquet")


def convert_dates_to_seconds(frame):
    dates = frame.select_dtypes(["datetime", "datetimetz"])
    epoch = pd.Timestamp(0, tz="UTC")
    return frame.assign(**{name: (pd.to_datetime(dates[name], utc=True) - epoch).dt.total_seconds() for name in dates})


def list_text_columns(frame):
    return [name for name in frame if not pd.api.types.is_numeric_dtype(frame[name])]


def measure_best_time(workload, repeats=5, budget=3.0):
    """The best of up to `repeats` runs; no new one starts after `budget` seconds."""
    times = []
    while len(times) < repeats and sum(times) < budget:
        start = time.perf_counter()
        workload()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_interleaved(*workloads, rounds=5, repeats=5, budget=1.0):
    """The best time of each. They alternate, so that changes in the machine's load affect all equally."""
    return np.min(
        [[measure_best_time(workload, repeats, budget) for workload in workloads] for _ in range(rounds)], axis=0
    )


def get_peak_bytes():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def print_comparison(workload, own_value, peer_value, peer_name, target=None, unit="s"):
    """Print one row of a Markdown table. The ratio is the peer's figure over ours."""
    if peer_value is None:
        print(f"| {workload} | {own_value:.3g} {unit} | {peer_name}: no result | | |", flush=True)
        return
    target_text = "" if target is None else f"{target:g}" + ("" if peer_value / own_value >= target else ": **missed**")
    print(
        f"| {workload} | {own_value:.3g} {unit} | {peer_name}: {peer_value:.3g} {unit} "
        f"| {peer_value / own_value:,.2f} | {target_text} |",
        flush=True,
    )


@contextmanager
def start_peer(name, python, seconds=0):
    """Start a peer in its own Python, and yield a function that sends it a request. No response gives None."""
    command = [python, str(Path(__file__).with_name(f"{name}_runner.py")), str(seconds)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def send_request(**request):
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or "null")

        yield send_request


start_pyvtreat = partial(start_peer, "pyvtreat")


@contextmanager
def start_prefect_server():
    """Run a Prefect server on loopback. Call this before importing Prefect, which reads its address once."""
    with tempfile.TemporaryDirectory() as home:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = str(listener.getsockname()[1])
        url = f"http://127.0.0.1:{port}/api"
        os.environ |= NO_TELEMETRY | QUIET_TERMINAL | {"PREFECT_HOME": home, "PREFECT_API_URL": url}
        from crossframe.deployments.local_server import run_local_server

        with run_local_server(int(port)):
            yield
            from crossframe.flows.connection import flush_to_server

            flush_to_server()


def save_for_peer(frame, path):
    converted = frame.astype(dict.fromkeys(list_text_columns(frame), "str"))
    pa.parquet.write_table(pa.Table.from_pandas(converted, preserve_index=False).replace_schema_metadata(), path)
    return path
