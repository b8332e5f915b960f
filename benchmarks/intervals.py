"""Coverage of the 95% intervals of `effects`.

python benchmarks/intervals.py [--tables 40]

Each table has new effects. The true values are computed on a much larger table, whose first rows are the sample.
"""

import argparse
import itertools

import numpy as np
import pandas as pd
from scipy import optimize, special

import crossframe as cf

# The link, its inverse, the overall level on that scale, and a draw of the outcome from its mean and exposure.
KINDS = {
    "numeric": (lambda mean: mean, lambda linear: linear, 10, lambda mean, years, rng: rng.normal(mean)),
    "binary": (special.logit, special.expit, -1, lambda mean, years, rng: rng.random(len(mean)) < mean),
    "count": (np.log, np.exp, -0.5, lambda mean, years, rng: rng.poisson(mean * years)),
}
POPULATION = 100_000
LEVELS = pd.Index([f"level{index}" for index in range(200)])
COLUMNS = ("few", "many", "tied", "number")


def make_synthetic_table(kind, rows, effect_sd, rng):
    """Columns of 4, 200 and 25 levels (correlated with the first) and a number, with each row's true components."""
    coarse_codes, fractions = rng.integers(4, size=rows), 1 / np.arange(3, 203)
    codes = {"few": coarse_codes, "many": rng.choice(200, rows, p=fractions / fractions.sum())}
    codes["tied"] = np.where(
        rng.random(rows) < 0.8, coarse_codes * 6 + rng.integers(6, size=rows), rng.integers(25, size=rows)
    )
    table = pd.DataFrame({name: LEVELS.take(values) for name, values in codes.items()})
    components = pd.DataFrame({name: rng.normal(0, effect_sd, 200)[values] for name, values in codes.items()})
    table["number"] = rng.normal(size=rows) + 0.3 * coarse_codes
    components["number"] = effect_sd * np.sin(rng.uniform(1, 2.5) * table["number"] + rng.uniform(0, 6))
    _, inverse, level, draw = KINDS[kind]
    table["years"] = rng.uniform(0.2, 2, rows) if kind == "count" else 1.0
    mean = inverse(level + components.sum(axis=1).to_numpy())
    return table.assign(y=draw(mean, table["years"], rng)), components, mean


def compute_coverage(kind, rows, effect_sd, rng):
    """For each column, marginal and adjusted, the fraction of its intervals that contain the true effect."""
    table, components, mean = make_synthetic_table(kind, max(POPULATION, rows), effect_sd, rng)
    (link, inverse, *_), years = KINDS[kind], table["years"].to_numpy()
    extra = {"exposure": "years"} if kind == "count" else {}
    result = cf.design(table[:rows], "y", kind=kind, variables=COLUMNS, coders=["impact", "clean"], **extra)
    overall = np.average(mean, weights=years)
    for column in COLUMNS:
        effects, component = result.effects(column), components[column].to_numpy()
        if "high" in effects:
            bucket = np.searchsorted((effects["high"][:-1] + effects["low"][1:].to_numpy()) / 2, table[column])
        else:
            bucket = pd.Index(effects["level"]).get_indexer(table[column]) % (len(effects) + 1)
        shift = optimize.brentq(
            lambda shift, component=component: (
                np.average(inverse(link(overall) + component + shift), weights=years) - overall
            ),
            -9,
            9,
        )
        sums = np.array(
            [np.bincount(bucket, years * values)[: len(effects)] for values in (1, mean, component + shift)]
        )
        means, adjusted = sums[1:] / sums[0]
        for prefix, truth in (("", link(means) - link(overall)), ("adjusted_", adjusted)):
            errors = (effects[f"{prefix}effect"] - truth).abs() / effects[f"{prefix}standard_error"]
            yield {"column": column, "effect": prefix.strip("_") or "marginal", "covered": (errors < 1.96).mean()}


def compute_sparse_coverage(rng, rows=2_500, class_count=9):
    """Whether the marginal and adjusted intervals contain the one large effect of a column that has no other."""
    table = pd.DataFrame({"rare": rng.random(rows) < 0.04, "noise": LEVELS.take(rng.integers(5, size=rows))})
    rates = np.where(table["rare"], 0.12, 0.04)
    table["y"] = LEVELS.take(np.where(rng.random(rows) < rates, 0, rng.integers(1, class_count, size=rows)))
    result = cf.design(table, "y", categorical="rare", coders=["logit"])
    effects = result.effects("rare", LEVELS[0]).sort_values("rows").iloc[0]
    truth = special.logit(0.12) - special.logit(0.04 * 0.12 + 0.96 * 0.04)
    return {
        prefix.strip("_") or "marginal": abs(effects[f"{prefix}effect"] - truth)
        < 1.96 * effects[f"{prefix}standard_error"]
        for prefix in ("", "adjusted_")
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=40)
    rng, cases = np.random.default_rng(0), itertools.product(KINDS, (1_000, 20_000), (0.2, 0.6))
    results = pd.DataFrame(
        dict(zip(("kind", "rows", "spread"), case, strict=True)) | fractions
        for case, _ in itertools.product(cases, range(parser.parse_args().tables))
        for fractions in compute_coverage(*case, rng)
    )
    for index in (["kind", "rows", "spread"], "kind"):
        print(results.pivot_table("covered", index, ["effect", "column"]).round(3), end="\n\n")
    sparse = pd.DataFrame(compute_sparse_coverage(rng) for _ in range(4 * parser.parse_args().tables))
    print("One large effect among null ones:", sparse.mean().round(3).to_dict())


if __name__ == "__main__":
    main()
