"""Skill on later rows: train up to a cut-off in time, and test on the next period and on the next quarter of the rows.

python benchmarks/later_rows.py DATA [--only skill validation] [--tables NAME ...] [--methods NAME ...]
"""

import argparse
import itertools
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
from common import convert_dates_to_seconds, iter_real_tables
from models import (
    LIGHTGBM_PARAMETERS,
    compute_skill,
    encode_with_sklearn,
    fit_with_early_stopping,
    make_lightgbm_model,
    make_linear_model,
)
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold, cross_val_predict
from threadpoolctl import threadpool_limits

import crossframe as cf

TABLES = ["flights", "kick", "texas_housing", "movie_ratings", "diabetes_readmission", "diseases", "weather"]
HELD_OUT_TABLES = ["covid", "inspections", "wages"]  # Not used to develop the defaults, and reported separately.
CUT_OFFS = (0.55, 0.65, 0.75)
HORIZONS = {"next period": 1 / 30, "next quarter": 1 / 4}  # As fractions of the table's rows.
ROWS = 25_000
# For each method, the minimum gain in skill over the peer: on average, and on the worst table.
TARGETS = {"defaults": (0.05, -0.02), "time": (None, -0.04)}


@cache
def load_in_time_order(directory, name, seed=0):
    """A sample of a dated table, or the start of one that has only its file's order."""
    entry, frame = next(iter_real_tables(directory, [name], subdirectories=("more", "dated")))
    if time := entry.get("time_column"):
        frame = frame.sample(min(len(frame), ROWS), random_state=seed).sort_values(time, kind="stable")
    frame, outcome = frame.head(ROWS).reset_index(drop=True), entry["outcome"]
    if entry["kind"] != "numeric":
        frame[outcome] = pd.factorize(frame[outcome], sort=True)[0]
    return entry, frame


def split_at_fraction(frame, fraction, time_column=None):
    """Return the rows before the cut-off, and the test rows of each horizon. No time value is split.

    Each boundary is the change of time value nearest to its fraction of the rows. A horizon has at least one value.
    """
    is_first_of_time = ~frame[time_column].duplicated() if time_column else np.ones(len(frame), bool)
    boundaries = np.append(np.flatnonzero(is_first_of_time), len(frame))

    def find_nearest(candidates, index):
        return candidates[np.abs(candidates - index).argmin()]

    start = find_nearest(boundaries[1:-1], int(fraction * len(frame)))
    return frame[:start], {
        horizon: frame[start : find_nearest(boundaries[boundaries > start], start + int(length * len(frame)))]
        for horizon, length in HORIZONS.items()
    }


def encode_with_peer(train, test, entry):
    """TargetEncoder, with dates as seconds, and their month, weekday and hour as levels."""

    def add_date_parts(frame):
        dates = frame.select_dtypes(["datetime", "datetimetz"])
        pairs = itertools.product(dates, ("month", "day_of_week", "hour"))
        levels = {f"{name}_{part}": getattr(dates[name].dt, part).astype(str) for name, part in pairs}
        return convert_dates_to_seconds(frame).assign(**levels)

    return encode_with_sklearn(add_date_parts(train), add_date_parts(test), entry["outcome"], entry["kind"])


def encode_with_crossframe(train, test, entry, **settings):
    result = cf.design(train, entry["outcome"], kind=entry["kind"], **settings)
    return result.cross_frame.to_numpy(), result.plan.prepare(test).to_numpy()


def encode_with_time_split(train, test, entry):
    if time := entry.get("time_column"):
        return encode_with_crossframe(train, test, entry, split="time", split_by=time)
    return encode_with_crossframe(
        train.assign(row=train.index), test, entry, split="time", split_by="row", exclude="row"
    )


METHODS = {"peer": encode_with_peer, "defaults": encode_with_crossframe, "time": encode_with_time_split}


def measure_method(directory, name, cut_off, method, seed=0):
    """Fit the encoder and both models once, and return a record of their skills for each horizon."""
    entry, frame = load_in_time_order(directory, name, seed)
    train, tests = split_at_fraction(frame, cut_off, entry.get("time_column"))
    y, kind = train[entry["outcome"]], entry["kind"]
    x, new = METHODS[method](train, max(tests.values(), key=len), entry)  # Each horizon is a prefix of the longest.
    models = {"linear": make_linear_model(kind).fit(x, y), "LightGBM": fit_with_early_stopping(x, y, kind)}
    return [
        {"table": name, "cut-off": cut_off, "method": method, "horizon": horizon}
        | {label: compute_skill(model, new[: len(test)], test[y.name], y, kind) for label, model in models.items()}
        for horizon, test in tests.items()
    ]


def format_gain(gains, target):
    text = ", ".join(f"{model} {gain:+.3f}" for model, gain in gains.items())
    return text if target is None else f"{text} (target {target:+}: {'met' if gains.min() >= target else 'MISSED'})"


def print_skills(title, results):
    """Print each table's mean skill over the cut-offs, and each method's gain over the peer."""
    means = results.groupby(["table", "method"], sort=False)[["linear", "LightGBM"]].mean()
    table = means.unstack(sort=False)
    table.loc["mean"] = table.mean()
    print(f"\n{title}\n{table.round(3).to_string()}")
    methods = set(results["method"])
    for method, (min_mean_gain, min_table_gain) in TARGETS.items():
        if {method, "peer"} <= methods:
            gains = means.xs(method, level="method") - means.xs("peer", level="method")
            print(f"{method}, mean gain: {format_gain(gains.mean(), min_mean_gain)}")
            print(f"{method}, worst table: {format_gain(gains.min(), min_table_gain)}", flush=True)


def benchmark_skill(pool, args):
    cases = itertools.product([args.data], args.tables, CUT_OFFS, args.methods, [args.seed])
    results = pd.DataFrame(itertools.chain.from_iterable(pool.map(measure_method, *zip(*cases, strict=True))))
    for horizon, rows in results.groupby("horizon", sort=False):
        is_held_out = rows["table"].isin(HELD_OUT_TABLES)
        subsets = {"development tables": rows[~is_held_out], "held-out tables": rows[is_held_out]}
        if is_held_out.nunique() > 1:
            subsets["all tables"] = rows
        for label, subset in subsets.items():
            if len(subset):
                print_skills(f"Skill on the {horizon}, {label}", subset)


def measure_validation(directory, name, method):
    """LightGBM's skill as estimated by a validation method, and as measured on later rows."""
    entry, frame = load_in_time_order(directory, name)
    train, tests = split_at_fraction(frame, CUT_OFFS[-1], entry.get("time_column"))
    test, outcome, kind = tests["next quarter"], entry["outcome"], entry["kind"]
    result, y = (
        cf.design(train, outcome, kind=kind, split=method["split"], **method.get("settings", {})),
        train[outcome],
    )
    x, new = result.cross_frame.to_numpy(), result.plan.prepare(test).to_numpy()
    folds = list(method["folds"](result, x))
    objective = {"numeric": "l2", "binary": "binary", "multiclass": "multiclass"}[kind]
    parameters = LIGHTGBM_PARAMETERS | {"objective": objective, "num_class": y.nunique() if kind == "multiclass" else 1}
    stopping = lightgbm.early_stopping(30, verbose=False)
    losses = lightgbm.cv(parameters, lightgbm.Dataset(x, y), 600, folds=folds, callbacks=[stopping])
    model = make_lightgbm_model(kind, n_estimators=len(next(iter(losses.values()))))
    reported = [
        compute_skill(model.fit(x[fit], y.iloc[fit]), x[test_rows], y.iloc[test_rows], y.iloc[fit], kind)
        for fit, test_rows in folds
    ]
    return np.mean(reported), compute_skill(model.fit(x, y), new, test[outcome], y, kind)


def get_shuffled_folds(result, x):
    return KFold(5, shuffle=True, random_state=0).split(x)


def get_design_folds(result, x):
    return result.cv


def get_last_fifth(result, x):
    return [np.split(np.arange(len(x)), [len(x) * 4 // 5])]


VALIDATION_METHODS = {
    "stratified, shuffled": {"split": "stratified", "folds": get_shuffled_folds, "settings": {"time": False}},
    "defaults, shuffled": {"split": "auto", "folds": get_shuffled_folds},
    "defaults, result.cv": {"split": "auto", "folds": get_design_folds},
    "defaults, the last fifth": {"split": "auto", "folds": get_last_fifth},
}


def measure_readmission(directory, rows):
    """Readmission within 30 days, on the first rows in file order."""
    _, frame = next(iter_real_tables(directory, ["diabetes_readmission"]))
    train, tests = split_at_fraction(frame.assign(readmitted=(frame["readmitted"] == "<30") * 1)[:rows], CUT_OFFS[-1])
    test = tests["next quarter"]
    result, y, lines = cf.design(train, "readmitted"), train["readmitted"], []
    x, new = result.cross_frame.to_numpy(), result.plan.prepare(test).to_numpy()
    n_trees = fit_with_early_stopping(x, y, "binary").best_iteration_
    for label, model in (
        ("linear", make_linear_model("binary")),
        ("LightGBM", make_lightgbm_model("binary", n_estimators=n_trees)),
    ):
        within = cross_val_predict(model, x, y, cv=result.cv, method="predict_proba")[:, 1]
        predicted = model.fit(x, y).predict_proba(new)[:, 1]
        lines.append(
            f"readmission, {rows:,} rows, {label}: AUC {roc_auc_score(y, within):.3f} by result.cv and "
            f"{roc_auc_score(test['readmitted'], predicted):.3f} held out (target: within 0.03); mean prediction "
            f"{predicted.mean():.4f} for a rate of {test['readmitted'].mean():.4f} (target: within 10%)"
        )
    return "\n".join(lines)


def benchmark_validation(pool, args):
    row_counts = (ROWS, 101_766) if "diabetes_readmission" in args.tables else ()
    readmissions = [pool.submit(measure_readmission, args.data, row_count) for row_count in row_counts]
    futures = {
        (method, name): pool.submit(measure_validation, args.data, name, VALIDATION_METHODS[method])
        for method in VALIDATION_METHODS
        for name in args.tables
    }
    scores = pd.Series({case: "{:.3f} / {:.3f}".format(*future.result()) for case, future in futures.items()})
    print("Skill as validated / on later rows", scores.unstack(sort=False).to_string(), sep="\n")
    print(*(future.result() for future in readmissions), sep="\n")


def start_worker():
    warnings.simplefilter("ignore")
    pa.set_cpu_count(1)
    threadpool_limits(1)


def main():
    benchmarks = {"skill": benchmark_skill, "validation": benchmark_validation}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the directory with manifest.json, more/ and dated/")
    tables = [*TABLES, *HELD_OUT_TABLES]
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), help="the encoders for skill")
    parser.add_argument("--only", nargs="*", choices=benchmarks, default=list(benchmarks))
    parser.add_argument("--seed", type=int, default=0, help="picks the sample of rows")
    args = parser.parse_args()
    with ProcessPoolExecutor(initializer=start_worker) as pool:
        for name in args.only:
            benchmarks[name](pool, args)


if __name__ == "__main__":
    main()
