"""The built-in model against CatBoost: skill and time on random splits, and skill on later rows.

python benchmarks/model_accuracy.py DATA [--only random later] [--tables NAME ...] [--seeds 0 1 2] [--results FILE]
"""

import argparse
import json
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
from accuracy import KINDS, sample_and_split, score_catboost
from common import convert_dates_to_seconds, iter_real_tables
from later_rows import HELD_OUT_TABLES, TABLES, load_in_time_order, split_at_fraction
from models import compute_skill

import crossframe as cf

FREE_TEXT_TABLES = ["food_reviews", "midwest_survey", "open_payments"]
SET_ASIDE_TABLES = ["caravan", "films", "hours", "lending", "telco"]  # Not used to develop the model.
LATER_CUT_OFF = 0.75


def score_model(train, test, entry, model):
    outcome, kind = entry["outcome"], entry["kind"]
    start = time.perf_counter()
    predictions = cf.design(train, outcome, kind=kind, model=model).predict(test).to_numpy()
    seconds = time.perf_counter() - start
    fitted = SimpleNamespace(predict=lambda _: predictions[:, 0], predict_proba=lambda _: predictions)
    return {"seconds": seconds, "skill": compute_skill(fitted, None, test[outcome], train[outcome], kind)}


def measure_method(train, test, entry, method):
    if method != "catboost":
        return score_model(train, test, entry, method)
    result = score_catboost(*map(convert_dates_to_seconds, (train, test)), entry["outcome"], entry["kind"])
    return {"seconds": result["seconds"], "skill": result["lightgbm"]}


def iter_cases(args):
    """Yield each case's key, its training and test rows, and its manifest entry."""
    for entry, frame in iter_real_tables(args.data, args.tables, ("more", "ordinary")) if "random" in args.only else ():
        for seed in args.seeds if entry["kind"] in KINDS and entry["name"] not in FREE_TEXT_TABLES else ():
            # A random split has no later rows, so both methods get the dates as plain numbers.
            train, test = sample_and_split(convert_dates_to_seconds(frame), entry, seed)
            for method in ("catboost", "auto"):
                yield {"split": "random", "table": entry["name"], "seed": seed, "method": method}, train, test, entry
    for name in (*TABLES, *HELD_OUT_TABLES) if "later" in args.only else ():
        entry, frame = load_in_time_order(args.data, name)
        if entry.get("time_column") and name in (args.tables or [name]):
            train, tests = split_at_fraction(frame, LATER_CUT_OFF, entry["time_column"])
            for method in ("catboost", "auto", "linear", "lightgbm"):
                yield (
                    {"split": "later", "table": name, "seed": 0, "method": method},
                    train,
                    tests["next quarter"],
                    entry,
                )


def print_report(results):
    for split, rows in results.groupby("split"):
        skill, seconds = (rows.pivot_table(metric, "table", "method") for metric in ("skill", "seconds"))
        gain = skill["auto"] - skill["catboost"]
        print(f"\n{split}\n{skill.assign(gain=gain).join(seconds[['auto', 'catboost']].add_suffix(' s')).round(3)}")
        is_set_aside = skill.index.isin(SET_ASIDE_TABLES if split == "random" else HELD_OUT_TABLES)
        for label, mask in {"all": slice(None), "development": ~is_set_aside, "set aside": is_set_aside}.items():
            print(
                f"{label}: wins {(gain[mask] > 0).sum()} of {len(gain[mask])}, mean {gain[mask].mean():+.4f}, "
                f"median {gain[mask].median():+.4f}, worst {gain[mask].min():+.4f}, "
                f"time ratio {seconds['auto'][mask].sum() / max(seconds['catboost'][mask].sum(), 1e-9):.2f}, "
                f"mean skill {skill[mask].mean().round(3).to_dict()}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the directory with manifest.json, more/, ordinary/ and dated/")
    parser.add_argument("--only", nargs="+", choices=["random", "later"], default=["random", "later"])
    parser.add_argument("--tables", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--results", type=Path, help="a JSON Lines file of results, to resume from and add to")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = (
        list(map(json.loads, args.results.read_text().splitlines())) if args.results and args.results.exists() else []
    )
    for case, train, test, entry in iter_cases(args):
        if not any(case.items() <= row.items() for row in rows):
            rows.append(case | measure_method(train, test, entry, case["method"]))
            if args.results:
                args.results.write_text("\n".join(map(json.dumps, rows)))
    print_report(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
