"""The parts of speed.py that time the flows and the command line, on a running Prefect server."""

import itertools
import logging
import os
import shutil
import sqlite3
import subprocess
import sys
import time
import uuid
from contextlib import closing
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
from common import MILLION, VTREAT_CODERS, make_standard_table, measure_best_time, measure_interleaved, print_comparison

import crossframe as cf
from crossframe.io.write import write_table

SERVER_IDLE_SECONDS = 1.5  # Seconds for which the server goes on recording a run that has ended.
FEATURES = ("plain", "dates and customers", "formulas and pairs", "free text", "a count", "a database")


def run_cli(*arguments, env=None):
    program = Path(sys.executable).with_name("crossframe")
    subprocess.run([program, *arguments], check=True, capture_output=True, env=env)


def train_cold(data, directory, **settings):
    """Run the train flow with an empty store."""
    from crossframe import flows

    return flows.train(data, "y", store=directory / "stores" / uuid.uuid4().hex, **settings)


def train_with_library(data, directory, **settings):
    result = cf.design(cf.read_table(data), "y", **settings)
    write_table([result.cross_frame], f"{directory}/cross.parquet")
    write_table([result.score_frame], f"{directory}/scores.parquet")
    result.plan.save(directory / "plan.json")


def prepare_with_library(data, directory):
    write_table([cf.load_plan(directory / "plan.json").prepare(cf.read_table(data))], f"{directory}/out.parquet")


def measure_with_empty_store(workload, directory):
    time.sleep(SERVER_IDLE_SECONDS)
    shutil.rmtree(directory / "stores", ignore_errors=True)
    return measure_best_time(workload, repeats=1)


def benchmark_flow_overhead(args):
    from prefect import flow

    from crossframe import flows

    data = args.directory / "data.parquet"
    empty = measure_best_time(flow(name="empty")(lambda: None))
    for rows, name, settings in (
        (MILLION, "all defaults", {}),
        (MILLION, "vtreat's coders", {"coders": VTREAT_CODERS}),
        (100_000, "all defaults", {}),
        (1_000, "all defaults", {}),
    ):
        make_standard_table(rows).to_parquet(data)
        workloads = [partial(train, data, args.directory, **settings) for train in (train_with_library, train_cold)]
        workload, first = map(
            min,
            zip(
                *([measure_with_empty_store(item, args.directory) for item in workloads] for _ in range(5)), strict=True
            ),
        )
        limit = "1.5 times (design, files, empty flow)"
        print_comparison(f"train flow, {rows:,} rows, {name}", first, 1.5 * (workload + empty), limit, 1)
        (store,) = (args.directory / "stores").iterdir()
        time.sleep(SERVER_IDLE_SECONDS)
        rerun = measure_best_time(partial(flows.train, data, "y", store=store, **settings))
        print_comparison("  unchanged", rerun, empty + first / 10, "an empty flow and a tenth of the first run", 1)


def benchmark_interfaces(args):
    """Seconds from file to file, with vtreat's coders. scikit-learn's interface has no files."""
    from crossframe import flows

    directory, coders = args.directory, {"coders": VTREAT_CODERS}
    data, new, out = (directory / f"{name}.parquet" for name in ("data", "new", "out"))
    flags = "--outcome", "y", "--coders", ",".join(VTREAT_CODERS), "--store", directory / "stores"
    print("| Table | Step | scikit-learn, in memory | Library | Flow | Command line |")
    for shape in ((1_000,), (100_000,), (MILLION,), (10 * MILLION,), (50_000, 1_000, 1_000)):
        table, other = (make_standard_table(*shape, seed=seed) for seed in (0, 1))
        table.to_parquet(data)
        other.to_parquet(new)
        encoder, y = cf.CrossFrameEncoder(**coders), table.pop("y")
        steps = {
            "train": [
                partial(encoder.fit_transform, table, y),
                partial(train_with_library, data, directory, **coders),
                partial(train_cold, data, directory, **coders),
                partial(run_cli, "train", data, *flags),
            ],
            "prepare": [
                partial(encoder.transform, other[list(table)]),
                partial(prepare_with_library, new, directory),
                partial(flows.prepare, new, directory / "plan.json", out, store=directory / "stores"),
                partial(run_cli, "prepare", new, "--plan", directory / "plan.json", "--out", out, *flags[-2:]),
            ],
        }
        for step, workloads in steps.items():
            seconds = [
                min(measure_with_empty_store(workload, directory) for _ in range(1 + (table.size < 5e7)))
                for workload in workloads
            ]
            cells = " | ".join(f"{item:.3g}" for item in seconds)
            print(f"| {len(table):,} by {table.shape[1]:,} | {step} | {cells} |", flush=True)


def benchmark_no_server(args):
    """The command line with no server configured, once Prefect's own database has been made."""
    directory, data, new = args.directory, args.directory / "data.csv", args.directory / "new.csv"
    serverless_env = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    serverless_env["PREFECT_HOME"] = str(directory / "home")
    make_standard_table(300).to_csv(new, index=False)
    make_standard_table(2_000, seed=1).to_csv(data, index=False)
    train = partial(run_cli, "train", data, "--outcome", "y", "--store", directory / "stores", env=serverless_env)
    train()
    prepare = partial(
        run_cli, "prepare", new, "--plan", "data", "--out", directory / "out.csv", "--store", directory / "stores"
    )
    own_value, served = measure_interleaved(partial(prepare, env=serverless_env), prepare, rounds=3)
    print_comparison(
        "crossframe prepare, 300 rows, no server", own_value, 1.3 * served, "1.3 times that with a server", 1
    )
    make_standard_table(MILLION).to_csv(data, index=False)
    imports = measure_best_time(partial(subprocess.run, [sys.executable, "-c", "import crossframe.flows"], check=True))
    workloads = partial(train_with_library, data, directory), train
    workload, own_value = map(
        min, zip(*([measure_with_empty_store(item, directory) for item in workloads] for _ in range(2)), strict=True)
    )
    print_comparison(
        "crossframe train, 1M rows of CSV, no server",
        own_value,
        1.5 * workload + imports,
        "1.5 times the work, and imports",
        1,
    )


def make_feature_table(name, rows):
    """Return a table that exercises the feature `name`, and its settings."""
    table, rng = make_standard_table(rows, 5, 5), np.random.default_rng(1)
    if name == "dates and customers":
        days = pd.to_datetime(np.sort(rng.integers(19_000, 19_700, rows)), unit="D")
        return table.assign(day=days, customer=rng.integers(rows // 8, size=rows), y=table["y"] + np.sin(days.day)), {}
    if name == "formulas and pairs":
        return table.assign(y=table["y"] + (table["number0"] * table["number1"]).fillna(0)), {}
    if name == "free text":
        words = rng.zipf(1.3, (rows, 20)).clip(max=20_000)
        notes = [" ".join(f"word{word}" for word in row_words) for row_words in words.tolist()]
        return table.assign(note=notes, y=table["y"] + (words == 7).any(axis=1)), {}
    if name == "a count":
        return table.assign(y=rng.poisson(np.exp(table["y"] / 3))), {"kind": "count"}
    return table, {}


def benchmark_features(args):
    """Seconds with all defaults, on 10 columns and those of the feature. Retraining adds a ninth more rows."""
    from crossframe import flows

    directory = args.directory
    data, database = directory / "data.parquet", cf.Database(f"sqlite:///{directory}/data.sqlite", table="data")
    print(
        "| Table | Rows | Library | Encoder | Effects and report | Explain | Train flow | Retrain flow | Command line |"
    )
    for name, rows in itertools.product(FEATURES, (2_000, 200_000)):
        table, settings = make_feature_table(name, rows)
        table.to_parquet(data)
        source = database if name == "a database" else data
        if source is database:
            with closing(sqlite3.connect(directory / "data.sqlite")) as connection:
                table.to_sql("data", connection, index=False, if_exists="replace")
        result = cf.design(table, "y", **settings)
        flags = [
            "--outcome",
            "y",
            "--store",
            directory / "stores",
            *(f"--{key}={value}" for key, value in settings.items()),
        ]
        workloads = [
            partial(cf.design, table, "y", **settings)
            if source is data
            else lambda: cf.design(cf.read_table(database), "y"),
            partial(cf.CrossFrameEncoder(**settings).fit_transform, table.drop(columns="y"), table["y"]),
            partial(result.report, directory / "report.html"),
            partial(result.plan.explain, table),
            partial(train_cold, source, directory, **settings),
        ]
        seconds = [
            measure_with_empty_store(workload, directory) if index == 4 else measure_best_time(workload, 1)
            for index, workload in enumerate(workloads)
        ]
        rerun = {"name": "again", "store": directory / "stores", **settings}
        flows.train(table[: rows * 9 // 10], "y", **rerun)
        seconds += [measure_best_time(partial(flows.retrain, source, "y", **rerun), 1)]
        seconds += [measure_with_empty_store(partial(run_cli, "train", str(source), *flags), directory)]
        print(f"| {name} | {rows:,} | {' | '.join(f'{item:.2g}' for item in seconds)} |", flush=True)


def encode_slowly(name, x, y, weights):
    """A level's mean, after some seconds of pure-Python work."""
    sum(step * step for step in range(3_000 * len(y)))
    return y.groupby(x).transform("mean")


def benchmark_two_workers(args):
    directory, data = args.directory, args.directory / "data.parquet"
    make_standard_table(30_000, text=1, numbers=0).to_parquet(data)
    timestamps = {}
    log, handler = logging.getLogger("crossframe.progress"), logging.Handler()
    handler.emit = lambda record: timestamps.update({record.getMessage(): time.perf_counter()})
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    seconds, spans = [], []
    for workers in (1, 2):
        train_cold(
            data,
            directory,
            custom_coders={"slow": "flow_speed:encode_slowly"},
            options=cf.RunOptions(runner="processes", workers=workers),
        )
        seconds.append(timestamps["Scoring and auditing"] - timestamps["Fitting the folds"])
        time.sleep(3)
        fits = {"task_runs": {"name": {"like_": "fit-"}}, "sort": "END_TIME_DESC", "limit": 6}
        runs = pd.DataFrame(httpx.post(f"{os.environ['PREFECT_API_URL']}/task_runs/filter", json=fits).json())
        spans.append((pd.Timestamp(runs["end_time"].max()) - pd.Timestamp(runs["start_time"].min())).total_seconds())
    print_comparison("fold fitting, pure-Python coder, two workers", spans[1], spans[0], "one worker", 1.6)
    print_comparison("  with the workers' start-up", seconds[1], seconds[0], "one worker", 1.6)


def benchmark_start_up(args):
    import_pandas = partial(subprocess.run, [sys.executable, "-c", "import pandas"], check=True)
    own_value, peer_value = measure_interleaved(partial(run_cli, "--help"), import_pandas, rounds=1)
    print_comparison("crossframe --help", own_value, peer_value, "import pandas", 1)
