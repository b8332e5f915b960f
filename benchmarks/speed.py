"""Speed through every interface, as ratios to peers measured in the same run.

python benchmarks/speed.py [DATA] [--pyvtreat PYTHON] [--only headline shapes ...]
"""

import argparse
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv
from common import (
    MILLION,
    VTREAT_CODERS,
    convert_dates_to_seconds,
    get_peak_bytes,
    iter_real_tables,
    list_text_columns,
    make_standard_table,
    measure_best_time,
    measure_interleaved,
    print_comparison,
    save_for_peer,
    start_prefect_server,
    start_pyvtreat,
)
from flow_speed import (
    benchmark_features,
    benchmark_flow_overhead,
    benchmark_interfaces,
    benchmark_no_server,
    benchmark_start_up,
    benchmark_two_workers,
)
from models import make_target_encoder

import crossframe as cf

PYVTREAT_TIMEOUT_SECONDS = 120


def convert_outcome(table, kind):
    y = table["y"]
    return (
        table
        if kind == "numeric"
        else table.assign(y=(y > 0) * 1 if kind == "binary" else np.digitize(y, [-1, 0, 1, 2]))
    )


def cross_fit_with_polars(frame, text):
    """What a user might write by hand: fixed smoothing, random folds, no plan and no scores."""
    import polars as pl

    rows = frame.lazy().with_columns(
        fold=np.random.default_rng(0).integers(5, size=len(frame)), y=pl.col("y") - pl.col("y").mean()
    )
    codes = [
        (
            (pl.col("y").sum().over(name) - pl.col("y").sum().over(name, "fold"))
            / (pl.len().over(name) - pl.len().over(name, "fold") + 10)
        ).alias(name)
        for name in text
    ]
    return rows.select(codes).collect()


def measure_design_in_subprocess(rows, settings):
    """The seconds of three designs and their peak memory, in a process that reads the table as pyvtreat's does."""
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        make_standard_table(rows).to_parquet(f"{directory}/table")
        return pool.submit(design_file, f"{directory}/table", settings).result()


def design_file(path, settings):
    table = pd.read_parquet(path)
    return [measure_best_time(lambda: cf.design(table, "y", **settings), repeats=1) for _ in range(3)], get_peak_bytes()


def time_pyvtreat(python, table, outcome, kind):
    """pyvtreat's response, or None where it is absent, fails or does not finish in time."""
    if not python:
        return None
    with tempfile.TemporaryDirectory() as directory, start_pyvtreat(python, PYVTREAT_TIMEOUT_SECONDS) as send_request:
        positive = table[outcome].iloc[:1].tolist()[0]
        return send_request(
            train=save_for_peer(table, f"{directory}/table"),
            outcome=outcome,
            kind=kind,
            positive=positive,
            repeat_seconds=2,
        )


def benchmark_headline(args):
    import polars as pl

    table = make_standard_table(MILLION, numbers=0)
    text = list_text_columns(table)
    for kind in ("binary", "numeric"):
        frame, encoder = convert_outcome(table, kind), make_target_encoder(kind)
        sklearn_encoder = cf.CrossFrameEncoder(coders=["impact"])
        own_value, polars_seconds, encoded = measure_interleaved(
            partial(cf.design, frame, "y", coders=["impact"]),
            partial(cross_fit_with_polars, pl.from_pandas(frame), text),
            partial(sklearn_encoder.fit_transform, frame[text], frame["y"]),
        )
        peer_value = measure_best_time(partial(encoder.fit_transform, frame[text], frame["y"]), budget=8)
        print_comparison(f"impact with scores, {kind}", own_value, peer_value, "scikit-learn", 12)
        print_comparison(f"impact with scores, {kind}", own_value, polars_seconds, "Polars", 2)
        print_comparison(f"the same as CrossFrameEncoder, {kind}", encoded, peer_value, "scikit-learn", 12)

    plan, new = (cf.design(table, "y", coders=["impact"]).plan, make_standard_table(MILLION, numbers=0, seed=1)[text])
    print_comparison(
        "prepare, 1M rows",
        measure_best_time(lambda: plan.prepare(new)),
        measure_best_time(lambda: encoder.transform(new)),
        "scikit-learn",
        10,
    )
    row, record = new.head(1), new.iloc[0].to_dict()
    peer_value = measure_best_time(lambda: encoder.transform(row))
    small_plan = cf.design(table.head(1_000), "y", coders=["impact"]).plan
    for name, call, target in (
        ("a one-row frame", lambda plan: plan.prepare(row), 100),
        ("prepare_record", lambda plan: plan.prepare_record(record), 5_000),
    ):
        own_value = measure_best_time(partial(call, plan), repeats=1_000)
        print_comparison(name, own_value, peer_value, "scikit-learn", target)
        print_comparison(
            name, own_value, measure_best_time(partial(call, small_plan), repeats=1_000), "itself with few levels"
        )
    full_table = make_standard_table(MILLION)
    plan, record = cf.design(full_table, "y").plan, full_table.iloc[0].to_dict()
    print_comparison(
        "prepare_record, all defaults",
        measure_best_time(lambda: plan.prepare_record(record), 1_000),
        peer_value,
        "scikit-learn",
    )


def benchmark_defaults(args):
    """With every default on. scikit-learn encodes the text columns alone."""
    large, classes = make_standard_table(MILLION), make_standard_table(200_000)
    for name, table, kind, target in (
        ("1M rows, numeric", large, "numeric", 2),
        ("1M rows, binary", convert_outcome(large, "binary"), "binary", 2),
        ("200,000 rows, 10 classes", bin_outcome(classes, 10), "multiclass", 1),
        ("1,000 rows", make_standard_table(1_000), "numeric", 0.2),
    ):
        own_value, peer_value = measure_interleaved(
            partial(cf.design, table, "y", kind=kind),
            partial(make_target_encoder(kind).fit_transform, table[list_text_columns(table)], table["y"]),
            rounds=3,
            budget=5,
        )
        print_comparison(f"all defaults, {name}", own_value, peer_value, "scikit-learn", target)
    for entry, frame in iter_real_tables(args.data, ["flights", "diabetes_readmission"]) if args.data else ():
        outcome, kind = entry["outcome"], entry["kind"]
        text = frame[list_text_columns(convert_dates_to_seconds(frame.drop(columns=outcome)))]
        own_value, peer_value = measure_interleaved(
            partial(cf.design, frame, outcome, kind=kind),
            partial(make_target_encoder(kind).fit_transform, text, frame[outcome]),
            rounds=2,
        )
        print_comparison(f"all defaults, the whole of {entry['name']}", own_value, peer_value, "scikit-learn")
    plan, new = cf.design(large, "y").plan, make_standard_table(200, seed=1).drop(columns="y")
    rows, records = [new[index : index + 1] for index in range(len(new))], new.to_dict("records")
    own_value, peer_value = measure_interleaved(
        lambda: [*map(plan.prepare, rows)], lambda: [*map(plan.prepare_record, records)]
    )
    print_comparison(
        "a one-row frame, all defaults", own_value / len(new), 15 * peer_value / len(new), "15 times prepare_record", 1
    )
    with tempfile.TemporaryDirectory() as directory:
        large.to_csv(path := f"{directory}/table.csv", index=False)
        own_value, peer_value = measure_interleaved(
            partial(cf.read_table, path), partial(pyarrow.csv.read_csv, path), budget=3
        )
    print_comparison("read_table of a CSV", own_value, 1.5 * peer_value, "1.5 times pyarrow.csv", 1)
    for text in (5, 10):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            imports, peak, output = pool.submit(measure_multiclass_memory, text).result()
        name = f"150 classes, {text} of 10 columns text, peak memory"
        print_comparison(name, peak / 1e9, (3 * output + imports) / 1e9, "3 times the output, and imports", 1, "GB")


def bin_outcome(table, count):
    return table.assign(y=pd.qcut(table["y"], count, labels=False))


def measure_multiclass_memory(text):
    table = bin_outcome(make_standard_table(20_000, text, 10 - text), 150)
    cf.design(bin_outcome(table[:200], 2), "y")
    imports = get_peak_bytes()
    output = cf.design(table, "y", kind="multiclass").cross_frame.memory_usage().sum()
    return imports, get_peak_bytes(), output


def benchmark_whole_table(args):
    peer_value = time_pyvtreat(args.pyvtreat, make_standard_table(MILLION), "y", "numeric")
    for name, settings, speed_target, memory_target in (
        ("vtreat's coders", {"coders": VTREAT_CODERS}, 25, 3),
        ("all defaults", {}, 5, 2),
    ):
        seconds, peak = measure_design_in_subprocess(MILLION, settings)
        print_comparison(name, min(seconds), peer_value and peer_value["seconds"], "pyvtreat", speed_target)
        print_comparison(
            f"{name}, peak memory",
            peak / 1e9,
            peer_value and peer_value["peak_bytes"] / 1e9,
            "pyvtreat",
            memory_target,
            "GB",
        )


def benchmark_growth(args):
    for name, settings in (
        ("impact", {"coders": ["impact"]}),
        ("vtreat's coders", {"coders": VTREAT_CODERS}),
        ("all defaults", {"dtype": "float32"}),
    ):
        small, large = (measure_design_in_subprocess(rows, settings) for rows in (MILLION, 10 * MILLION))
        print_comparison(f"10M rows, {name}", min(large[0]), 12 * min(small[0]), "12 times 1M rows", 1)
        print_comparison(f"10M rows, {name}, first call", large[0][0], 12 * small[0][0], "12 times 1M rows", 1)
        print_comparison(
            f"10M rows, {name}, peak memory", large[1] / 1e9, 11 * small[1] / 1e9, "11 times 1M rows", 1, "GB"
        )


def iter_shape_cases(args):
    for rows in (1_000, 100_000, 10 * MILLION):
        yield f"{rows:,} rows", make_standard_table(rows), "y", "numeric", None
    yield "50,000 by 2,000", make_standard_table(50_000, 1_000, 1_000), "y", "numeric", None
    table = make_standard_table(100_000)
    text = list_text_columns(table)
    for kind in ("binary", "multiclass"):
        yield kind, convert_outcome(table, kind), "y", kind, None
    yield "weights (peers: none)", table, "y", "numeric", np.random.default_rng(0).lognormal(size=len(table))
    for dtype in ("object", "category"):
        yield f"{dtype} columns", table.astype(dict.fromkeys(text, dtype)), "y", "numeric", None
    yield (
        "integer columns",
        table.assign(**{name: table[name].str[5:].astype(int) for name in text}),
        "y",
        "numeric",
        None,
    )
    for entry, frame in iter_real_tables(args.data) if args.data else ():
        yield entry["name"], convert_dates_to_seconds(frame), entry["outcome"], entry["kind"], None


def benchmark_shapes(args):
    for name, table, outcome, kind, weights in iter_shape_cases(args):
        inputs = table.drop(columns=outcome)
        text = list_text_columns(inputs) or [column for column in inputs if column.startswith("text")]
        effect = "impact" if kind == "numeric" else "logit"
        settings = {"kind": kind, "categorical": text} | ({} if weights is None else {"weights": "w"})
        frame = table if weights is None else table.assign(w=weights)
        own_value, peer_value = measure_interleaved(
            partial(cf.design, frame, outcome, variables=text, coders=["impact"], **settings),
            partial(make_target_encoder(kind).fit_transform, inputs[text], table[outcome]),
            rounds=5 if table.size < 5e7 else 1,
            repeats=10,
            budget=0.5 if table.size < 5e7 else 10,
        )
        print_comparison(f"{name}: impact", own_value, peer_value, "scikit-learn", 2)
        if len(table) <= MILLION:  # Beyond that, pyvtreat needs more memory than the machine has.
            coders = [
                coder for coder in VTREAT_CODERS if coder != "impact" and (coder != "deviation" or kind == "numeric")
            ]
            own_value = measure_best_time(partial(cf.design, frame, outcome, coders=[*coders, effect], **settings))
            peer_value = time_pyvtreat(args.pyvtreat, table.astype(dict.fromkeys(text, "str")), outcome, kind)
            print_comparison(f"{name}: vtreat's coders", own_value, peer_value and peer_value["seconds"], "pyvtreat", 2)


def main():
    server_benchmarks = (
        benchmark_flow_overhead,
        benchmark_two_workers,
        benchmark_interfaces,
        benchmark_no_server,
        benchmark_features,
    )
    benchmarks = {
        benchmark.__name__.removeprefix("benchmark_"): benchmark
        for benchmark in (
            benchmark_headline,
            benchmark_defaults,
            benchmark_whole_table,
            benchmark_growth,
            benchmark_shapes,
            benchmark_start_up,
            *server_benchmarks,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="the directory with manifest.json")
    parser.add_argument("--pyvtreat", help="the Python that has pyvtreat")
    parser.add_argument("--only", nargs="*", choices=benchmarks, default=list(benchmarks))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    selected = [benchmark for name, benchmark in benchmarks.items() if name in args.only]
    for benchmark in selected:
        if benchmark not in server_benchmarks:
            benchmark(args)
    with start_prefect_server(), tempfile.TemporaryDirectory() as directory:
        args.directory = Path(directory)
        for benchmark in selected:
            if benchmark in server_benchmarks:
                benchmark(args)


if __name__ == "__main__":
    main()
