"""Hold-out skill of a linear model and of boosted trees on each encoder's output.

python benchmarks/accuracy.py DATA --pyvtreat PYTHON --tabprep PYTHON
"""

import argparse
import itertools
import json
import tempfile
import time
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import (
    convert_dates_to_seconds,
    iter_real_tables,
    list_text_columns,
    save_for_peer,
    start_peer,
    start_pyvtreat,
)
from models import (
    MODELS,
    compute_model_skills,
    compute_skill,
    encode_with_sklearn,
    fill_missing_levels,
    fit_with_early_stopping,
)
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split

import crossframe as cf

ENCODERS = ["sklearn", "sklearn+onehot", "skrub", "pyvtreat"]
FOR_LIGHTGBM = ["raw", "tabprep", "catboost"]
KINDS = ("numeric", "binary", "multiclass")
TABPREP_COLUMNS = 0.3  # The fraction of TabPrep's hundreds of columns that each tree sees.


def sample_and_split(frame, entry, seed):
    """At most 30,000 rows, without classes under 20 rows, split 70/30."""
    frame = frame.sample(min(len(frame), 30_000), random_state=seed)
    y = frame[entry["outcome"]]
    if entry["kind"] != "numeric":
        frame = frame[y.map(y.value_counts()).astype(int) >= 20]
        frame[y.name] = pd.factorize(frame[y.name].astype(str), sort=True)[0]
    return [part.reset_index(drop=True) for part in train_test_split(frame, test_size=0.3, random_state=seed)]


def encode_with_crossframe(train, test, outcome, kind, **settings):
    result = cf.design(train, outcome=outcome, kind=kind, **settings)
    return result.cross_frame.to_numpy(), result.plan.prepare(test).to_numpy()


def encode_through_csv(train, test, outcome, kind):
    """Save as CSV and read back, so that codes arrive as plain integers."""
    with tempfile.TemporaryDirectory() as directory:
        for name, frame in (("train", train), ("test", test)):
            frame.to_csv(f"{directory}/{name}.csv", index=False)
        train, test = (cf.read_table(f"{directory}/{name}.csv") for name in ("train", "test"))
    assert not list_text_columns(train)
    return encode_with_crossframe(train, test, outcome, kind)


def encode_with_skrub(train, test, outcome, kind):
    from skrub import TableVectorizer

    encoder, imputer = TableVectorizer(), SimpleImputer(add_indicator=True)
    fitted = imputer.fit_transform(encoder.fit_transform(train.drop(columns=outcome)))
    return fitted, imputer.transform(encoder.transform(test.drop(columns=outcome)))


def encode_with_pyvtreat(train, test, outcome, kind, python):
    with tempfile.TemporaryDirectory() as directory, start_pyvtreat(python) as send_request:
        paths = {
            name: save_for_peer(frame, f"{directory}/{name}") for name, frame in (("train", train), ("test", test))
        }
        response = send_request(**paths, out=f"{directory}/out.npz", outcome=outcome, kind=kind, positive=1)
        arrays = np.load(f"{directory}/out.npz")
        return arrays["train"], arrays["test"], response["seconds"]


def score_catboost(train, test, outcome, kind):
    from catboost import CatBoostClassifier, CatBoostRegressor

    x, y = fill_missing_levels(train.drop(columns=outcome)), train[outcome]
    fit_x, stop_x, fit_y, stop_y = train_test_split(x, y, test_size=0.1, random_state=0)
    model = (CatBoostRegressor if kind == "numeric" else CatBoostClassifier)(
        iterations=600,
        cat_features=list_text_columns(x),
        early_stopping_rounds=30,
        verbose=0,
        allow_writing_files=False,
    )
    start = time.perf_counter()
    model.fit(fit_x, fit_y, eval_set=(stop_x, stop_y))
    result = compute_skill(model, fill_missing_levels(test[x.columns]), test[outcome], y, kind)
    return {"seconds": time.perf_counter() - start, "lightgbm": result}


def score_native_lightgbm(train, test, outcome, kind, **extra):
    """LightGBM, with its own handling of text and of missing values."""
    x = train.drop(columns=outcome)
    levels = {name: pd.CategoricalDtype(x[name].dropna().astype("str").unique()) for name in list_text_columns(x)}
    x, new = (
        frame.astype(dict.fromkeys(levels, "str")).astype(levels).set_axis(range(x.shape[1]), axis=1)
        for frame in (x, test[x.columns])
    )
    return {
        "lightgbm": compute_skill(
            fit_with_early_stopping(x, train[outcome], kind, **extra), new, test[outcome], train[outcome], kind
        )
    }


def score_tabprep(train, test, outcome, kind, send_request, models):
    with tempfile.TemporaryDirectory() as directory:
        frames = {"train": train, "test": test}
        paths = {name: save_for_peer(frame, f"{directory}/{name}") for name, frame in frames.items()}
        timing = send_request(**paths, outcome=outcome, kind=kind)
        generated = [pd.read_parquet(paths[name]).assign(**{outcome: frame[outcome]}) for name, frame in frames.items()]
    return timing | (
        score_native_lightgbm(*generated, outcome, kind, colsample_bytree=TABPREP_COLUMNS) if models else {}
    )


def measure_method(method, frame, entry, seed, args, request_tabprep):
    outcome, kind = entry["outcome"], entry["kind"]
    train, test = sample_and_split(
        frame if method == "crossframe+dates" else convert_dates_to_seconds(frame), entry, seed
    )
    if method == "catboost":
        return score_catboost(train, test, outcome, kind)
    if method == "raw":
        return score_native_lightgbm(train, test, outcome, kind)
    if method == "tabprep":
        return score_tabprep(train, test, outcome, kind, request_tabprep, args.models)
    encode = {
        "crossframe-csv": encode_through_csv,
        "crossframe-stratified": partial(encode_with_crossframe, split="stratified"),
        "sklearn": encode_with_sklearn,
        "sklearn+onehot": partial(encode_with_sklearn, one_hot=True),
        "skrub": encode_with_skrub,
        "pyvtreat": partial(encode_with_pyvtreat, python=args.pyvtreat),
    }.get(method, encode_with_crossframe)
    start = time.perf_counter()
    train_x, test_x, *reported_seconds = encode(train, test, outcome, kind)
    seconds = reported_seconds[0] if reported_seconds else time.perf_counter() - start
    return {"seconds": seconds} | compute_model_skills(
        train_x, test_x, train[outcome], test[outcome], kind, args.models
    )


def print_report(results):
    """Each table's mean over the splits. A gain's standard error is over the splits, which all methods share."""
    for metric in results.columns.intersection([*MODELS, "seconds"]):
        by_split = results.pivot(index=["table", "seed"], columns="method", values=metric).dropna(axis=1, how="all")
        table = by_split.groupby("table").mean()
        peers = table.columns.intersection(ENCODERS + FOR_LIGHTGBM)
        compared = metric != "seconds" and "crossframe" in table and len(peers)
        if compared:
            best = table[peers].idxmax(axis=1)
            gains = by_split["crossframe"] - [row[best[name]] for (name, _), row in by_split.iterrows()]
            table["over best peer"], table["standard error"] = (
                gains.groupby("table").mean(),
                gains.groupby("table").sem(),
            )
        table.loc["mean"] = table.mean(skipna=False)
        print(f"\n{metric}\n{table.round(4).to_string(na_rep='')}")
        for name in peers if compared else ():
            gains = by_split["crossframe"] - by_split[name]
            errors = gains.groupby("seed").mean().sem(), gains.groupby("table").mean().sem()
            print(f"Over {name}: {gains.mean():.4f}, standard error {errors[0]:.4f} by split, {errors[1]:.4f} by table")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with manifest.json, more/ and ordinary/")
    parser.add_argument("--pyvtreat", help="the Python that has pyvtreat")
    parser.add_argument("--tabprep", help="the Python that has autogluon.features")
    parser.add_argument("--tables", nargs="*")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS), help="none, to time the encoders")
    own_methods = ["crossframe", "crossframe+dates", "crossframe-csv", "crossframe-stratified"]
    parser.add_argument("--methods", nargs="*", default=[*own_methods, *ENCODERS, *FOR_LIGHTGBM])
    parser.add_argument("--results", type=Path, help="a JSON Lines file of results, to resume from and add to")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = (
        list(map(json.loads, args.results.read_text().splitlines())) if args.results and args.results.exists() else []
    )
    tables = iter_real_tables(args.data, args.tables, subdirectories=("more", "ordinary"))
    with start_peer("tabprep", args.tabprep) if args.tabprep else nullcontext() as request_tabprep:
        for entry, frame in (result for result in tables if result[0]["kind"] in KINDS):
            skipped = {
                "crossframe+dates": frame.select_dtypes(["datetime", "datetimetz"]).empty,
                "crossframe-csv": entry["name"] != "amazon_access",
                "pyvtreat": not args.pyvtreat,
                "tabprep": not args.tabprep,
            }
            for seed, method in itertools.product(args.seeds, args.methods):
                case = {"table": entry["name"], "seed": seed, "method": method}
                if not skipped.get(method) and not any(case.items() <= row.items() for row in rows):
                    rows.append(case | measure_method(method, frame, entry, seed, args, request_tabprep))
                    if args.results:
                        args.results.write_text("\n".join(map(json.dumps, rows)))
    print_report(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
