"""The figures that the report prints, against pandas on the same rows."""

import re
from html import unescape

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import FIXTURES, make_mixed_table
from scipy import special

import crossframe as cf

ROW_COUNT = 4000


@pytest.fixture
def render(tmp_path):
    def render_page(result, **options):
        result.report(tmp_path / "report.html", **options)
        return (tmp_path / "report.html").read_text().partition("</style>")[2]

    return render_page


def to_text(html):
    return " ".join(unescape(re.sub("<[^>]+>", " ", html)).split())


def get_panel(page, name):
    return re.search(f"(?s)<h3>{name}</h3>(.*?)</section>", page)[1]


def get_changes(page):
    return [to_text(item) for item in re.findall("(?s)<li>(.*?)</li>", page.partition('id="changes"')[2])]


def parse_number(text):
    return float(text.replace(",", "").rstrip("%")) / (100 if text.endswith("%") else 1)


def make_table(seed=0, rows=ROW_COUNT):
    random = np.random.default_rng(seed)
    return random, pd.DataFrame(
        {
            "shop": random.choice([*"abcd"], rows),
            "size": random.integers(100, 1000, rows).astype(float),
            "years": random.uniform(0.2, 3, rows),
        }
    )


@pytest.mark.parametrize("kind", ["numeric", "binary", "count"])
def test_printed_means_match_pandas(kind, render):
    random, table = make_table()
    link = table["size"] / 500 + (table["shop"] == "b") - 2
    outcomes = {
        "numeric": 1000 * random.normal(link + 5),
        "binary": random.random(ROW_COUNT) < special.expit(link),
        "count": random.poisson(np.exp(link) * table["years"]),
    }
    settings = {"exposure": "years"} if kind == "count" else {"exclude": "years"}
    table["y"] = outcomes[kind]
    page = render(cf.design(table, "y", kind=kind, **settings))

    def assert_matches(rows, row_count, mean):
        expected = rows["y"].sum() / (rows["years"].sum() if kind == "count" else len(rows))
        assert (parse_number(row_count), parse_number(mean)) == (len(rows), pytest.approx(expected, 1e-3, 6e-4))

    assert_matches(table, "4,000", re.search(r"Base rate: (?:mean y )?([\d,.]*\d%?)", to_text(page))[1])
    levels = re.findall(r"\b([a-d]) ([\d,]+) rows (\S+)", to_text(get_panel(page, "shop")))
    assert sorted(level for level, *_ in levels) == [*"abcd"]
    for level, *figures in levels:
        assert_matches(table[table["shop"] == level], *figures)
    ranges = re.findall(r"(\d+) to (\d+) ([\d,]+) (\S+)", to_text(get_panel(page, "size")))
    assert len(ranges) > 25
    for low, high, *figures in ranges:
        assert_matches(table[table["size"].between(int(low), int(high))], *figures)


def test_curve_fills_its_panel_and_ticks_lie_at_their_values(render):
    random, table = make_table(rows=20_000)
    table["shop"] = table["shop"].mask(table.index < 40, "rare")
    table["floor"] = np.where(random.random(len(table)) < 0.6, 0, table["size"].sample(frac=1, random_state=1))
    rate = np.where(table["shop"] == "rare", 0.95, 0.07 + 0.1 * (table["size"] - 100) / 900)
    table["y"] = random.random(len(table)) < rate + 0.1 * (table["floor"] == 0)
    result = cf.design(table, "y", exclude="years")
    page = render(result)

    panel, effects = get_panel(page, "size"), result.effects("size")
    x, y = np.array(re.findall(r"([\d.]+),([\d.]+)", re.search('<polyline points="(.*?)"', panel)[1]), float).T
    assert np.ptp(y) > 50
    y_ticks, x_ticks = (
        np.array(
            [(float(position), parse_number(label)) for position, label in re.findall(r':([\d.]+)%">([^<]+)', html)]
        )
        for html in re.findall(r'<div class="ticks [xy]">(.*?)</div>', panel)
    )
    assert (np.polyval(np.polyfit(*x_ticks.T, 1), x) - effects["low"]).between(-1, 40).all()
    expected_rates = special.expit(special.logit(table["y"].mean()) + effects["effect"])
    np.testing.assert_allclose(np.polyval(np.polyfit(*y_ticks.T, 1), 100 - y), expected_rates, atol=0.005)

    zeros = table[table["floor"] == 0]
    assert f"0 {len(zeros):,} rows {zeros['y'].mean():.1%}" in to_text(get_panel(page, "floor")).partition("apart")[2]


def test_map_cells_match_pandas(render):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"lat": random.uniform(42, 42.1, 2000), "lon": random.uniform(-93.7, -93.6, 2000)})
    table["y"] = random.normal(3 * ((table["lat"] > 42.05) & (table["lon"] > -93.65)))
    table.loc[0, "lat"], table.loc[1, "lon"] = 0, None
    result = cf.design(table, "y")
    cells = result.effects(("lon", "lat")).set_index("level")
    assert cells.loc[["(outside the map)", "(missing)"], "rows"].tolist() == [1, 1]
    for cell in cells.dropna().iloc[::20].itertuples():
        rows = table.query("@cell.south <= lat < @cell.north and @cell.west <= lon < @cell.east")
        assert (cell.rows, cell.mean) == (len(rows), pytest.approx(rows["y"].mean()))
    assert get_panel(render(result), "lat, lon").count("<title>") == len(cells) - 2
    assert result.plot_effects(("lat", "lon"))._repr_png_().startswith(b"\x89PNG")


def test_survival_column_that_matters_only_given_age(render):
    random = np.random.default_rng(0)
    sex = random.choice(["F", "M"], ROW_COUNT)
    age = random.normal(np.where(sex == "F", 69, 64), 10).round()
    lifetime = random.exponential(3000 / np.exp(0.1 * (age - 65) + 0.5 * (sex == "M")))
    table = pd.DataFrame({"sex": sex, "age": age, "noise": random.normal(size=ROW_COUNT)})
    table = table.assign(days=np.minimum(lifetime, 2000).round(), died=lifetime < 2000)
    result = cf.design(table, "died", kind="survival", duration="days", prune=True)
    importance = result.importance.set_index("source")
    assert importance["recommended"].to_dict() == {"age": True, "sex": True, "noise": False}
    assert importance["conditional"].to_dict() == {"age": False, "sex": True, "noise": False}
    assert "sex_is_M" in result.plan.columns

    text, men = to_text(render(result)), table[table["sex"] == "M"]
    assert f"Base rate: {table['died'].sum():,} events in {table['days'].sum():,.0f} days at risk" in text
    assert f"M {len(men):,} rows, {men['died'].sum():,} events in {men['days'].sum():,.0f} days" in text


def test_duplicate_columns_are_grouped(render):
    random, table = make_table()
    table["shop_id"] = table["shop"].map({"a": 7, "b": 3, "c": 9, "d": 1})
    table["y"] = random.normal(table["shop"] == "b")
    result = cf.design(table, "y")
    importance = result.importance.set_index("source")
    expected = 1 - table.groupby("shop")["y"].transform(lambda y: y - y.mean()).var() / table["y"].var()
    assert importance["duplicate_of"].to_dict() == {"shop": "", "shop_id": "shop", "size": "", "years": ""}
    assert importance.loc[["shop", "shop_id"], "group_adds"].tolist() == pytest.approx([expected] * 2, abs=0.01)
    for effects in map(result.effects, ("shop", "shop_id")):
        assert (effects["adjusted_standard_error"] < 1.2 * effects["standard_error"]).all()
        np.testing.assert_allclose(effects["adjusted_effect"], effects["effect"], atol=0.02)
    assert re.search(r"shop with its duplicate shop_id 0\.1\d+ 0\.1\d+ yes", to_text(render(result)))


@pytest.mark.parametrize("class_count", [6, 150])
def test_every_class_is_shown(class_count, render):
    random, table = make_table()
    table["y"] = [f"class {index}" for index in random.integers(class_count, size=ROW_COUNT)]
    panel = to_text(get_panel(render(cf.design(table, "y", coders=["prevalence", "clean"])), "shop"))
    assert set(re.findall(r"class \d+", panel)) == set(table["y"])


def test_pair_is_ranked_by_its_interaction(render):
    random = np.random.default_rng(0)
    table = pd.DataFrame({name: random.choice([*"pqrstu"], 20_000) for name in "ab"})
    is_special = (table["a"] == "p") & (table["b"] == "q")
    link = 3 * (table["a"] == "u") + 2 * (table["b"] == "u") + 3.5 * is_special - 3
    table["y"] = random.random(len(table)) < special.expit(link)
    result = cf.design(table, "y", pairs=[("a", "b")])
    level, ratio = re.search(r"(\w & \w) .*? \D([\d.]+) ", to_text(get_panel(render(result), "a x b"))).groups()
    main_effects = sm.GLM(
        table["y"],
        sm.add_constant(pd.get_dummies(table[["a", "b"]], drop_first=True, dtype=float)),
        sm.families.Binomial(),
    ).fit()
    offset = main_effects.fittedvalues[is_special].mean()
    expected = special.logit(table["y"][is_special].mean()) - special.logit(offset)
    assert (level, np.log(float(ratio))) == ("p & q", pytest.approx(expected, abs=0.15))


def make_curve_table(seed, rows):
    random, table = make_table(seed, rows)
    table["size"] = random.lognormal(size=rows)
    table["sold"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(700, size=rows), "D")
    return table.assign(y=random.normal(np.log(table["size"]), 0.1))


def test_another_sample_changes_no_effect(render):
    later, earlier = (cf.design(make_curve_table(seed, rows), "y") for seed, rows in ((1, 8000), (2, 1500)))
    changes = get_changes(render(later, since=earlier))
    assert [line for line in changes if " went from " in line] == []
    assert "No effect has changed by more than sampling error, nor has the outcome's mean." in changes


def test_changes_compare_the_same_rows(render):
    earlier, later = make_curve_table(1, 3000), make_curve_table(2, 4000).drop(columns="years")
    later["y"] += 0.5 + 2 * later["size"].between(1, 1.3) + 3 * (later["shop"] == "c")
    changes = "\n".join(get_changes(render(cf.design(later, "y", folds=4), since=cf.design(earlier, "y"))))
    for expected in ("3,000 then, 4,000 now", "folds was 5, and is 4", r"removed for .*years \(\d\)"):
        assert re.search(expected, changes)

    def assert_means(figures, query):
        expected = [table.query(query)["y"].mean() for table in (earlier, later)]
        assert list(map(float, figures)) == pytest.approx(expected, 1e-3)

    means = r", the mean y went from (\S+) to (\S*\d)"
    assert_means(re.search(f"Over all rows{means}", changes).groups(), "size > 0")
    assert_means(re.search(f"Where shop is c{means}", changes).groups(), "shop == 'c'")
    low, high, *figures = re.search(rf"Where size is at least (\S+) and under (\S+){means}", changes).groups()
    assert_means(figures, f"{low} <= size < {high}")
    assert 1 <= float(low) < 1.3
    assert "Where sold" not in changes


def test_released_version_is_a_baseline_and_can_be_plotted(render):
    store = cf.Store(FIXTURES / "store-format-2")
    version = store.get(store.names()[0])
    changes = get_changes(render(cf.design(make_mixed_table(300), "y"), since=version))
    assert any(line.startswith("Effects are not compared") for line in changes)
    column = version.importance["source"].iloc[0]
    assert version.effects(column).eval("lower < effect < upper").all()
    assert version.plot_effects(column)._repr_png_().startswith(b"\x89PNG")
