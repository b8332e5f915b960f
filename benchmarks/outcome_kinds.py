"""Counts, amounts and survival: how well each kind's own model does on each encoder's output, and the time to design.

python benchmarks/outcome_kinds.py DATA

The directory holds county_murders, health_spending and light_chains as Parquet, with a manifest.json.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
import statsmodels.api as sm
from common import iter_real_tables, make_standard_table
from scipy.optimize import minimize
from sklearn.linear_model import TweedieRegressor
from sklearn.metrics import mean_tweedie_deviance
from sklearn.model_selection import GridSearchCV, GroupShuffleSplit, KFold, ShuffleSplit
from sklearn.preprocessing import StandardScaler, TargetEncoder

import crossframe as cf

CATEGORICAL_COLUMNS = {
    "county_murders": ["countyid", "statefips", "year"],
    "health_spending": ["zper", "plan", "site", "coins", "year"],
    "light_chains": ["sex", "sample.yr", "flc.grp"],
}
POWERS = {"count": 1, "amount": 1.5}


def get_exposure(entry, table):
    name = entry.get("exposure") or entry.get("duration")
    return np.ones(len(table)) if name is None else np.maximum(table[name].to_numpy(float), 1)


def get_settings(entry):
    return {key: entry[key] for key in ("outcome", "kind", "exposure", "duration") if key in entry}


def encode_with_crossframe(entry, train, test):
    result = cf.design(train, **get_settings(entry))
    return result.cross_frame, result.plan.prepare(test)


def append_to_numbers(entry, train, test, codes):
    numbers = [
        name for name in train if name not in {*CATEGORICAL_COLUMNS[entry["name"]], *get_settings(entry).values()}
    ]
    means = train[numbers].mean()
    return [
        np.column_stack([table[numbers].fillna(means), values])
        for table, values in zip((train, test), codes, strict=True)
    ]


def encode_with_target_encoder(entry, train, test):
    """Of the rate, or for survival of the event."""
    labels, encoder = (
        CATEGORICAL_COLUMNS[entry["name"]],
        TargetEncoder(target_type="continuous", cv=KFold(5, shuffle=True, random_state=0)),
    )
    y = train[entry["outcome"]] / (1 if entry["kind"] == "survival" else get_exposure(entry, train))
    return append_to_numbers(
        entry, train, test, [encoder.fit_transform(train[labels], y), encoder.transform(test[labels])]
    )


def encode_with_gamma_poisson(entry, train, test):
    """log((observed + k) / (expected + k)) out of fold, with k by the method of moments."""

    def encode_column(fit, new, name):
        y, exposure = fit[entry["outcome"]].to_numpy(float), get_exposure(entry, fit)
        y = y / (y.var() / y.mean() if entry["kind"] == "amount" else 1)
        sums = (
            pd.DataFrame({"observed": y, "expected": exposure * y.sum() / exposure.sum()})
            .groupby(fit[name].to_numpy())
            .sum()
        )
        excess = ((sums["observed"] - sums["expected"]) ** 2 / sums["expected"]).sum() - len(sums)
        k = y.sum() / max(excess, 1e-3)
        return new[name].map(np.log((sums["observed"] + k) / (sums["expected"] + k))).astype(float).fillna(0)

    labels = CATEGORICAL_COLUMNS[entry["name"]]
    out_of_fold = np.empty((len(train), len(labels)))
    for fit, held_out in KFold(5, shuffle=True, random_state=0).split(train):
        out_of_fold[held_out] = np.column_stack(
            [encode_column(train.iloc[fit], train.iloc[held_out], name) for name in labels]
        )
    return append_to_numbers(
        entry, train, test, [out_of_fold, np.column_stack([encode_column(train, test, name) for name in labels])]
    )


def score_encoding(entry, train, test, x, new):
    """Mean deviance for each row, or for survival concordance."""
    scaler, y = StandardScaler().fit(x), entry["outcome"]
    x, new = scaler.transform(x), scaler.transform(new)
    new = new.clip(x.min(axis=0), x.max(axis=0))
    if entry["kind"] == "survival":
        return compute_concordance(
            new @ fit_cox(x, train[entry["duration"]], train[y]), test[entry["duration"]].to_numpy(), test[y].to_numpy()
        )
    exposure, power = get_exposure(entry, train), POWERS[entry["kind"]]
    rate = train[y].sum() / exposure.sum()
    model = GridSearchCV(
        TweedieRegressor(power=power, link="log", solver="newton-cholesky"),
        {"alpha": [1e-4, 1e-2, 0.1, 1]},
        cv=KFold(3, shuffle=True, random_state=0),
    )
    model.fit(x, train[y] / exposure / rate, sample_weight=exposure / exposure.mean())
    return mean_tweedie_deviance(test[y], model.predict(new) * rate * get_exposure(entry, test), power=power)


def fit_cox(x, durations, events, ridge=50):
    model = sm.PHReg(durations, x, events)

    def compute_loss(slopes):
        return ridge * slopes @ slopes / 2 - model.loglike(slopes), ridge * slopes - model.score(slopes)

    return minimize(compute_loss, np.zeros(x.shape[1]), jac=True, method="L-BFGS-B").x


def compute_concordance(risk, durations, events):
    compared = (durations[:, None] < durations) & (events[:, None] > 0)
    return (np.sign(risk[:, None] - risk)[compared].mean() + 1) / 2


def benchmark_accuracy(directory, names):
    rows = []
    for entry, table in iter_real_tables(directory, names):
        splitters = {"random": ShuffleSplit(3, test_size=0.25, random_state=0)}
        if group := entry.get("group_column"):
            splitters["new groups"] = GroupShuffleSplit(3, test_size=0.25, random_state=0)
        splits = [
            (name, split)
            for name, method in splitters.items()
            for split in method.split(table, groups=group and table[group])
        ]
        if "year" in table:
            later = table["year"] > table["year"].quantile(0.75)
            splits.append(("later rows", (np.flatnonzero(~later), np.flatnonzero(later))))
        for name, positions in splits:
            train, test = (table.iloc[values] for values in positions)
            scores = {
                method.__name__.removeprefix("encode_with_"): score_encoding(
                    entry, train, test, *method(entry, train, test)
                )
                for method in (encode_with_crossframe, encode_with_target_encoder, encode_with_gamma_poisson)
            }
            rows.append({"table": entry["name"], "split": name} | scores)
    return pd.DataFrame(rows).groupby(["table", "split"], sort=False).mean()


def benchmark_speed(rows):
    """Each kind's time to design with all defaults, over a binary outcome's on the same table."""
    table, rng = make_standard_table(rows), np.random.default_rng(0)
    z, years = (table.pop("y") / 2).to_numpy(), rng.lognormal(size=rows)
    count, lifetime = rng.poisson(years * np.exp(z)), rng.exponential(np.exp(-z))
    kinds = {
        "binary": ({"y": z > 0}, {}),
        "count": ({"y": count, "years": years}, {"kind": "count", "exposure": "years"}),
        "amount": ({"y": rng.gamma(count), "years": years}, {"kind": "amount", "exposure": "years"}),
        "survival": (
            {"y": lifetime < years, "years": np.minimum(lifetime, years)},
            {"kind": "survival", "duration": "years"},
        ),
        "two outcomes": ({"y": z, "z": z + rng.normal(size=rows)}, {"outcome": ["y", "z"]}),
    }
    times = {kind: [] for kind in kinds}
    for kind, (columns, settings) in [*kinds.items()] * (2 if rows > 100_000 else 5):
        start = time.perf_counter()
        cf.design(table.assign(**columns), **{"outcome": "y"} | settings)
        times[kind].append(time.perf_counter() - start)
    return {"rows": rows} | {kind: min(values) / min(times["binary"]) for kind, values in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--only", choices=["accuracy", "speed"])
    parser.add_argument("--tables", nargs="+", default=list(CATEGORICAL_COLUMNS))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.only != "speed":
        print(benchmark_accuracy(args.directory, args.tables).round(4).to_string())
    if args.only != "accuracy":
        print(pd.DataFrame(map(benchmark_speed, (2_000, 30_000, 300_000))).round(2).to_string(index=False))


if __name__ == "__main__":
    main()
