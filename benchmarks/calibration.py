"""Calibration of p-values: false positives on pure noise, power, and the audit's hit rate.

python benchmarks/calibration.py [--draws 2000] [--pyvtreat PYTHON]

A draw is one noise column. Columns are independent of each other, and share a table 20 at a time.
"""

import argparse
import itertools
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
from common import save_for_peer, start_pyvtreat
from models import make_lightgbm_model, make_linear_model
from scipy import stats
from sklearn.model_selection import KFold, cross_val_score

import crossframe as cf
from crossframe.demo import make_leaky_coders

COLUMNS_PER_TABLE = 20
OUTCOMES = {
    "normal": lambda z, rng: z,
    "log-normal": lambda z, rng: np.exp(z),
    "5% binary": lambda z, rng: z > np.quantile(z, 0.95),
    "multiclass": lambda z, rng: np.array(list("abcd"))[np.searchsorted([-0.5, 0.5, 1.3], z)],
}
# Each takes the exposure or the end of follow-up too, and gives the kind, the outcome, and its exposure or duration.
EXPOSURE_OUTCOMES = {
    "overdispersed count": lambda z, years, rng: ("count", rng.poisson(0.3 * years * np.exp(z)), years),
    "rare count": lambda z, years, rng: ("count", rng.poisson(0.05 * years), years),
    "amount": lambda z, years, rng: ("amount", rng.gamma(rng.poisson(0.3 * years * np.exp(z / 2)) / 2), years),
    "survival": lambda z, years, rng: ("survival", np.exp(z + 0.5) < years, np.minimum(np.exp(z + 0.5), years)),
}
SPLITS = ("random", "time", "given", "leave_one_out", "splitter", "grouped", "grouped, shared level")
SPLITS += ("auto", "auto, copies", "auto, day shocks", "auto, day shocks, shared level", "time, day shocks")


# There is one joint column in a design, so each of its draws needs a design: it gets fewer scenarios.
JOINT_SCENARIOS = [
    ("normal", 100, 5, False, "stratified"),
    ("multiclass", 100, 100, False, "stratified"),
    ("5% binary", 1_000, 1_000, False, "stratified"),
    ("log-normal", 1_000, 50, True, "stratified"),
    ("normal", 1_000, 50, False, "time"),
    ("log-normal", 1_000, 50, False, "leave_one_out"),
    ("5% binary", 1_000, 50, False, "grouped, shared level"),
    ("normal", 1_000, 50, False, "auto, copies"),
    ("normal", 1_000, 50, False, "auto, day shocks"),
    *((outcome, 1_000, 50, False, "auto") for outcome in EXPOSURE_OUTCOMES),
]


def iter_scenarios():
    base = {"rows": 1_000, "levels": 50, "weights": False, "split": "stratified", "bad": False}
    for outcome in OUTCOMES:
        common = base | {"outcome": outcome}
        for rows, levels in [(100, 5), (100, 100), (1_000, 5), (1_000, 50), (1_000, 1_000), (10_000, 500)]:
            yield common | {"rows": rows, "levels": levels}
        yield common | {"weights": True}
        yield from (common | {"split": split} for split in SPLITS)
        yield common | {"rows": 100, "levels": 67, "bad": True}
    for outcome in EXPOSURE_OUTCOMES:
        common = base | {"outcome": outcome}
        yield from (
            common | {"rows": rows, "levels": levels} for rows, levels in [(100, 5), (1_000, 5), (1_000, 1_000)]
        )
        yield common | {"weights": True}
        yield from (common | {"split": split} for split in ("auto", "time", "grouped, shared level"))
    yield base | {"outcome": "normal", "bad": True}
    yield base | {"outcome": "log-normal", "rows": 100_000, "levels": 5}
    yield base | {"outcome": "5% binary", "rows": 100_000, "levels": 100_000}


def make_noise_table(scenario, rng):
    """A table in which nothing is related to y, and the settings that split it as the scenario says."""
    rows, split = scenario["rows"], scenario["split"]
    group = rng.integers(rows // 10, size=rows)
    z = rng.normal(size=rows)
    if split.startswith("grouped") or "day shocks" in split:
        z = (z + rng.normal(size=rows)[group]) / np.sqrt(2)
    source_row = group if split.endswith("shared level") else np.arange(rows)
    day = group if "day shocks" in split else source_row
    names = pa.array([f"level{level}" for level in range(scenario["levels"])])
    settings = {"split": split.split(",")[0], "allow_leaks": True}
    if is_exposed := scenario["outcome"] in EXPOSURE_OUTCOMES:
        log_exposure = rng.normal(size=rows)
        settings["kind"], y, years = EXPOSURE_OUTCOMES[scenario["outcome"]](z, np.exp(log_exposure[source_row]), rng)
        table = {"y": y, "years": years}
        settings["duration" if settings["kind"] == "survival" else "exposure"] = "years"
    else:
        table = {"y": OUTCOMES[scenario["outcome"]](z, rng)}
    for index in range(COLUMNS_PER_TABLE):
        if is_exposed:  # Levels differ in their exposure, and not in their rate.
            codes = (stats.norm.cdf((log_exposure + rng.normal(size=rows)) / np.sqrt(2)) * scenario["levels"]).astype(
                int
            )
        else:
            codes = rng.integers(scenario["levels"], size=rows)
        table[f"text{index}"] = names.take(codes[source_row]).to_pandas()
        if not scenario["bad"]:
            table[f"number{index}"] = np.where(rng.random(rows) < 0.05, np.nan, rng.lognormal(size=rows))[source_row]
    for index in range(0 if scenario["bad"] else COLUMNS_PER_TABLE // 4):  # Each date has four parts.
        table[f"date{index}"] = pd.to_datetime(rng.integers(20_000, 21_000, rows)[day], unit="D")
    if "day shocks" in split:
        settings["time"] = "date0"
    elif (
        by := {"time": np.arange(rows) // 3, "given": group % 5, "grouped": group}.get(
            settings["split"], np.empty(0)
        ).tolist()
    ):
        table["by"], settings["split_by"] = by, "by"
    if split == "splitter":
        settings["split"] = KFold(4)
    if scenario["weights"]:
        table["w"], settings["weights"] = rng.lognormal(size=rows), "w"
    table = pd.DataFrame(table)
    if split == "auto, copies":  # Some rows are loaded twice, under new IDs.
        table = pd.concat([table, table.sample(frac=0.3, random_state=rng)], ignore_index=True)
        table["id"] = [f"row{row}" for row in table.index]
    return table, settings


@patch(
    "crossframe.pipeline.steps.audit_features", lambda context, jobs, features: [""] * len(features)
)  # It changes no p-value.
def measure_false_positives(scenario, draws, everywhere):
    """For each coder, its number of p-values and the fractions below 5%, 1% and 0.1%."""
    rng, results = np.random.default_rng(list(repr(scenario).encode())), []

    def collect_scores(table, settings, *coders, **extra):
        if table["y"].nunique() > 1:  # A small table may have no rare event.
            scores = cf.design(table, "y", coders=coders, **settings, **extra).score_frame
            results.append(scores[["coder", "significance"]])

    per_column = ["clean", "missing", "indicator", "prevalence", "curve", "impact", "date"]
    per_column += (
        ["deviation"]
        if "normal" in scenario["outcome"]
        else []
        if scenario["outcome"] in EXPOSURE_OUTCOMES
        else ["logit"]
    )
    for seed in range(draws // COLUMNS_PER_TABLE):
        table, settings = make_noise_table(scenario, rng)
        if scenario["bad"]:
            collect_scores(table, settings, custom_coders=make_leaky_coders(seed), center_custom=False)
            continue
        named = [(f"text{index}", f"number{index}") for index in range(COLUMNS_PER_TABLE)]
        collect_scores(table, settings, *per_column, "pair", pairs=named, max_pairs=0, min_fraction=0.025)
        with_joint = (
            everywhere
            or tuple(scenario[key] for key in ("outcome", "rows", "levels", "weights", "split")) in JOINT_SCENARIOS
        )
        for text, number in named if with_joint else ():
            collect_scores(table, settings, "joint", variables=[text, number])
    by_coder = pd.concat(results).groupby("coder")["significance"]
    return [
        scenario
        | {"coder": coder, "draws": len(p)}
        | {f"<{level}": (p < level).mean() for level in (0.05, 0.01, 0.001)}
        for coder, p in by_coder
        if len(p) >= draws / 2  # Some inputs are left uncoded, or dropped.
    ]


def make_level_table(rng, rows, levels, columns=1, effect=0.0):
    codes = rng.integers(levels, size=(columns, rows))
    y = rng.normal(size=rows) + rng.normal(0, effect, levels)[codes[0]]
    return pd.DataFrame(
        {f"x{index}": np.char.add("level", column_codes.astype(str)) for index, column_codes in enumerate(codes)}
        | {"y": y}
    )


def measure_power(draws):
    rng, results = np.random.default_rng(1), []
    for _ in range(draws):
        table = make_level_table(rng, 1_000, 50, effect=0.2)
        anova = stats.f_oneway(*(part.to_numpy() for _, part in table.groupby("x0")["y"])).pvalue
        results.append([cf.design(table, "y", coders=["impact"]).score_frame["significance"].iloc[0], anova])
    own_value, anova = (np.array(results) < 0.05).mean(axis=0)
    return f"Power at 5%: {own_value:.3f} (target 0.72; ANOVA {anova:.3f}), {draws} draws"


def measure_false_recommendations(draws):
    rng, draws = np.random.default_rng(2), draws // 10

    def make_table():
        numbers = pd.DataFrame(rng.normal(size=(1_000, 100))).add_prefix("n")
        return make_level_table(rng, 1_000, 30, columns=100).join(numbers)

    fraction = np.mean([cf.design(make_table(), "y").score_frame["recommended"].any() for _ in range(draws)])
    return f"200 noise columns, any recommended: {fraction:.3f} (target at most 0.10), {draws} draws"


def measure_search_false_positives(draws):
    """All defaults, where formulas and pairs are searched for and text is coded."""
    rng, words, scores, skills = np.random.default_rng(5), [f"word{index}" for index in range(500)], [], []
    for index in range(draws // 5):
        table = pd.DataFrame(rng.lognormal(size=(1_000, 30))).add_prefix("n")
        table["note"] = [" ".join(rng.choice(words, rng.integers(3, 20))) for _ in table.index]
        y = OUTCOMES["log-normal" if index % 2 else "normal"](rng.normal(size=1_000), rng)
        result = cf.design(table.assign(y=y), "y")
        scores.append(result.score_frame.assign(table=index))
        if index < draws // 50:
            models = make_linear_model("numeric"), make_lightgbm_model("numeric", n_estimators=30)
            x, shuffled = result.cross_frame.to_numpy(), KFold(5, shuffle=True, random_state=index)
            skills.append([cross_val_score(model, x, y, cv=shuffled).mean() for model in models])
    scores = pd.concat(scores)
    below = {level: scores["significance"] < level for level in (0.05, 0.01)}
    fractions = pd.DataFrame(below).groupby(scores["coder"].to_numpy()).agg(["mean", "size"])
    return (
        f"30 noise numbers and a text, {draws // 5} tables:\n{fractions.round(4)}\n"
        f"any recommended: {scores.groupby('table')['recommended'].any().mean():.3f}; "
        f"cross-validated R² of a linear model and of trees: {np.mean(skills, axis=0).round(3)}"
    )


def measure_audit(draws):
    rng = np.random.default_rng(3)

    def raises_leak_error(rows, levels, **settings):
        try:
            cf.design(make_level_table(rng, rows, levels), "y", **settings)
        except cf.LeakError:
            return True
        return False

    leave_one_out = {"split": "leave_one_out"}
    constant = sum(
        raises_leak_error(
            100,
            100,
            coders=[],
            custom_coders={"c": make_leaky_coders(index)["constant"]},
            center_custom=False,
            **leave_one_out,
        )
        for index in range(100)
    )
    impact = sum(raises_leak_error(2_000, 5, coders=["impact"], **leave_one_out) for _ in range(100))
    valid_coders = {"mean": lambda name, x, y, weights: y.groupby(x).transform("mean")}
    shapes = itertools.islice(itertools.cycle(itertools.product((100, 2_000), (2, 5, 10, 67))), draws // 2)
    false_alarms = sum(raises_leak_error(rows, levels, custom_coders=valid_coders) for rows, levels in shapes)
    detections = f"constant coder {constant}/100, leave-one-out impact {impact}/100"
    return f"Audit: {detections}, false alarms {false_alarms}/{draws // 2}"


def print_pyvtreat_rates(python, draws):
    rng = np.random.default_rng(4)
    with tempfile.TemporaryDirectory() as directory, start_pyvtreat(python) as send_request:
        for levels in (5, 50, 500):
            results = []
            for _ in range(draws // COLUMNS_PER_TABLE):
                path = save_for_peer(make_level_table(rng, 1_000, levels, COLUMNS_PER_TABLE), f"{directory}/table")
                results += send_request(train=path, outcome="y", kind="numeric", coders=["impact_code"])["significance"]
            print(f"pyvtreat impact, 1,000 rows, {levels} levels: {np.mean(np.array(results) < 0.05):.3f} below 0.05")


def start_worker():
    warnings.simplefilter("ignore")
    pa.set_cpu_count(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=2_000)
    parser.add_argument("--pyvtreat", help="the Python that has pyvtreat")
    parser.add_argument(
        "--joint-everywhere", action="store_true", help="test joint in every scenario, which takes hours"
    )
    parser.add_argument("--out", help="write every scenario to this CSV file")
    parser.add_argument("--exposed", action="store_true", help="test counts, amounts and survival alone")
    args = parser.parse_args()
    selected = [
        scenario for scenario in iter_scenarios() if scenario["outcome"] in EXPOSURE_OUTCOMES or not args.exposed
    ]
    with ProcessPoolExecutor(initializer=start_worker) as pool:
        checks = (
            ()
            if args.exposed
            else (measure_power, measure_false_recommendations, measure_search_false_positives, measure_audit)
        )
        futures = [pool.submit(check, args.draws) for check in checks]
        results = pd.DataFrame(
            itertools.chain(
                *pool.map(
                    measure_false_positives,
                    selected[::-1],
                    itertools.repeat(args.draws),
                    itertools.repeat(args.joint_everywhere),
                )
            )
        )
    if args.out:
        results.to_csv(args.out, index=False)
    summary = results.groupby("coder")[["<0.05", "<0.01", "<0.001"]].agg(["mean", "max"])
    print(f"{len(results)} scenarios\n{summary.round(4)}\n\nPast 6.5% or 1.6%:")
    print(results[(results["<0.05"] > 0.065) | (results["<0.01"] > 0.016)].round(4).to_string(index=False))
    print(*(future.result() for future in futures), sep="\n")
    if args.pyvtreat:
        print_pyvtreat_rates(args.pyvtreat, args.draws)


if __name__ == "__main__":
    main()
