"""Tables larger than memory, incremental retraining, and what partitioning costs in skill.

python benchmarks/scale.py [DATA] [--rows 50000000] [--directory SCRATCH]
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from common import (
    VTREAT_CODERS,
    iter_real_tables,
    make_standard_table,
    measure_best_time,
    print_comparison,
    start_prefect_server,
)
from models import compute_model_skills
from sklearn.model_selection import train_test_split

import crossframe as cf

PARTITION_ROWS = 1_000_000
MEMORY_CAP = 4e9


def write_partitions(directory, count):
    """A directory of the first `count` partitions of the standard table, each written once."""
    selected = directory / f"first-{count}"
    selected.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        file = directory / f"part-{index:03d}.parquet"
        if not file.exists():
            make_standard_table(PARTITION_ROWS, seed=index).to_parquet(file)
        if not (selected / file.name).exists():
            (selected / file.name).hardlink_to(file)
    return selected


def train_under_cap(data, store, *flags):
    """Run the command line, and kill it if its resident memory passes the cap. Returns seconds and peak."""
    command = [Path(sys.executable).with_name("crossframe"), "train", data, "--outcome", "y", "--store", store, *flags]
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            peak = max(peak, run.memory_info().rss)
            if peak > MEMORY_CAP:
                run.kill()
                raise SystemExit(f"Killed past the memory cap, after {time.perf_counter() - start:.0f} s.")
            time.sleep(0.02)
    assert run.returncode == 0
    seconds = time.perf_counter() - start
    published = sum(file.stat().st_size for file in (store / "plans").rglob("*") if file.is_file())
    cached = sum(file.stat().st_size for file in (store / "cache").rglob("*") if file.is_file())
    print(
        f"{data.name}: {seconds:.1f} s, peak {peak / 1e9:.2f} GB,",
        f"published {published / 1e9:.2f} GB, cache {cached / 1e9:.2f} GB",
    )
    shutil.rmtree(store)
    return seconds


def benchmark_large(args, directory):
    flags = ["--no-write-cross-frame"] if args.no_cross_frame else []
    small, big = (
        train_under_cap(write_partitions(directory, count), directory / "store", *flags) / count
        for count in (args.rows // 10 // PARTITION_ROWS, args.rows // PARTITION_ROWS)
    )
    print_comparison(
        f"seconds per million rows, {args.rows:,} rows", big, 1.5 * small, "1.5 times that of a tenth as many", 1
    )


def benchmark_incremental(args, directory):
    from crossframe import flows

    def train(count, store):
        options = cf.RunOptions(write_cross_frame=False)
        data = write_partitions(directory, count)
        time.sleep(5)  # The server is still recording the run before.
        return measure_best_time(
            lambda: flows.train(data, "y", name="plan", store=directory / store, coders=VTREAT_CODERS, options=options),
            1,
        )

    def measure_warm_and_cold():
        train(30, "warm")
        seconds = train(31, "warm"), train(31, "cold")
        assert len({str(cf.Store(directory / store).get("plan").manifest["files"]) for store in ("warm", "cold")}) == 1
        for store in ("warm", "cold"):
            shutil.rmtree(directory / store)
        return seconds

    print_comparison(
        "one partition added to 30, same plan",
        *np.min([measure_warm_and_cold() for _ in range(3)], axis=0),
        "from cold",
        8,
    )


def benchmark_skill(args, directory):
    from crossframe import flows

    for entry, frame in iter_real_tables(args.data, ["flights"]) if args.data else ():
        outcome = entry["outcome"]
        train, test = train_test_split(frame, test_size=0.3, random_state=0)
        train = train.sort_values("month", ignore_index=True)
        (directory / "flights").mkdir(exist_ok=True)
        for month, part in train.groupby("month"):
            part.to_parquet(directory / "flights" / f"{month:02d}.parquet", index=False)
        for name, run in (
            ("in memory", cf.design(train, outcome)),
            ("12 partitions", flows.train(directory / "flights", outcome, store=directory / "store")),
        ):
            skills = compute_model_skills(
                run.cross_frame, run.plan.prepare(test), train[outcome], test[outcome], "numeric"
            )
            print(f"flights, {name}:", {model: float(np.round(value, 4)) for model, value in skills.items()})


def main():
    benchmarks = {
        benchmark.__name__.removeprefix("benchmark_"): benchmark
        for benchmark in (benchmark_large, benchmark_incremental, benchmark_skill)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="the directory with manifest.json")
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--no-cross-frame", action="store_true", help="leave the cross-frame unwritten, to save disk")
    parser.add_argument("--directory", type=Path, help="keep the synthetic partitions here")
    parser.add_argument("--only", nargs="*", choices=benchmarks, default=list(benchmarks))
    args = parser.parse_args()
    with start_prefect_server(), tempfile.TemporaryDirectory() as scratch:
        for name in args.only:
            benchmarks[name](args, args.directory or Path(scratch))


if __name__ == "__main__":
    main()
