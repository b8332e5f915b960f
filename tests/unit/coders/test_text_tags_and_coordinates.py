import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import make_listings_table
from sklearn.neighbors import KNeighborsRegressor

import crossframe as cf
from crossframe.stats.ridge import fit_ridge_coefficients


def collect_coder_names(values, **settings):
    table = pd.DataFrame({"x": values, "y": np.random.default_rng(0).normal(size=len(values))})
    return {*cf.design(table, "y", **settings).score_frame["coder"]}


@pytest.mark.parametrize(("separator", "first_code_point"), [(" ", 0x61), ("", 0x4E00), ("", 0x0E01)])
def test_text_coder_recovers_signal_with_or_without_spaces(separator, first_code_point):
    rng = np.random.default_rng(0)
    words = ["".join(map(chr, first_code_point + rng.integers(24, size=3))) for _ in range(60)]
    word_indices = rng.integers(60, size=(1200, 6))
    signal = rng.normal(size=60)[word_indices].sum(axis=1)
    table = pd.DataFrame({"note": [separator.join(words[index] for index in row) for row in word_indices], "y": signal})
    result = cf.design(table[:900].assign(y=signal[:900] + rng.normal(size=900)), "y")
    prepared = result.plan.prepare(table[900:])
    assert np.corrcoef(prepared["note_text"], signal[900:])[0, 1] > 0.85
    assert prepared["note_length"].tolist() == table["note"][900:].str.len().tolist()
    assert not result.dropped


@pytest.mark.parametrize("template", ["customer {}", "user{}@example.com", "{:032x}", "Springfield {0}, {0}"])
def test_ids_are_neither_text_nor_tags(template):
    assert not collect_coder_names([template.format(number * 7919**5) for number in range(300)])


def test_town_region_strings_are_not_tags():
    assert "tags" not in collect_coder_names([f"town{index % 40}, region{index % 7}" for index in range(900)])


def test_text_and_tags_settings_override_detection():
    assert "text" in collect_coder_names([f"sku{index}" for index in range(300)], text="x")
    assert "tags" in collect_coder_names(["a b", "c", "d e"] * 50, tags="x")
    with pytest.raises(cf.CrossframeError, match="text names 'x', which is not a text input"):
        collect_coder_names(np.linspace(0, 1, 50), text="x")


@pytest.mark.parametrize("convert", [pd.DataFrame.copy, pl.from_pandas])
def test_lists_and_delimited_text_yield_equal_tags(convert):
    table = make_listings_table()[["genres", "y"]]
    representations = [table["genres"], table["genres"].str.replace("|", "; "), table["genres"].str.split("|")]
    results = [
        cf.design(convert(table.assign(genres=representation)), "y", coders=["tags"])
        for representation in representations
    ]
    for result in results:
        np.testing.assert_allclose(result.cross_frame.to_numpy(), results[0].cross_frame.to_numpy(), atol=1e-9)
    prepared = results[2].plan.prepare_record({"genres": ["war", "Sci-Fi", "unheard of"]})
    assert [name for name in prepared if prepared[name] == 1] == ["genres_has_sci_fi", "genres_has_war"]
    assert prepared["genres_count"] == 2 and prepared["genres_tags"] > 0.2


@pytest.mark.parametrize("file_name", ["rows.jsonl", "rows.csv", "arrays.csv"])
def test_serialized_lists_yield_equal_tags(file_name, tmp_path):
    table, path = make_listings_table(300)[["extras", "y"]].round(3), tmp_path / file_name
    table["extras"] = [[], ["it's", "café"], None, *table["extras"][3:]]
    if file_name == "rows.jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        arrays = table["extras"].map(np.array, na_action="ignore")
        table.assign(extras=arrays if file_name == "arrays.csv" else table["extras"]).to_csv(path, index=False)
    loaded_table = cf.read_table(path)
    expected, actual = (cf.design(source, "y", coders=["tags"]) for source in (table, loaded_table))
    pd.testing.assert_frame_equal(actual.cross_frame, expected.cross_frame)
    for row in (0, 1, 3):
        assert expected.plan.prepare_record(dict(loaded_table.loc[row])) == expected.plan.prepare_record(
            dict(table.loc[row])
        )


def test_float_lists_and_list_outcomes_raise():
    with pytest.raises(cf.CrossframeError, match="nested values"):
        collect_coder_names([[0.5, 1.5]] * 20)
    with pytest.raises(cf.CrossframeError, match="'extras' holds lists"):
        cf.design(make_listings_table(50), "extras")


def test_coordinates_coder_outperforms_knn():
    rng = np.random.default_rng(0)
    centers = np.array([[40, -74], [34, -118], [48, 2]])
    locations = centers[rng.integers(3, size=2500)] + rng.normal(0, 0.1, (2500, 2))
    signal = np.sin(20 * locations[:, 0]) * np.cos(15 * locations[:, 1]) + locations[:, 0] / 10
    table = pd.DataFrame(locations, columns=["Lat", "Lng"]).assign(y=signal + rng.normal(0, 0.7, 2500))
    code = cf.design(table[:2000], "y").plan.prepare(table[2000:])["Lat_Lng_place"]
    knn_predictions = KNeighborsRegressor(10).fit(locations[:2000], table["y"][:2000]).predict(locations[2000:])
    assert np.std(code - signal[2000:]) < np.std(knn_predictions - signal[2000:])


@pytest.mark.parametrize(
    ("names", "factor", "settings", "is_coded"),
    [
        (["start_lat", "start_lon"], 1, {}, True),
        (["start_lat", "end_lon"], 1, {}, False),
        (["lat", "long"], 1000, {}, False),
        (["north", "east"], 1e6, {"coordinates": [("north", "east")]}, True),
    ],
)
def test_coordinates_are_detected_by_name_and_range(names, factor, settings, is_coded):
    table = pd.DataFrame(np.random.default_rng(0).random((200, 3)) * factor, columns=[*names, "y"])
    assert ("coordinates" in {*cf.design(table, "y", **settings).score_frame["coder"]}) == is_coded


def test_ridge_solution_is_exact_for_few_terms():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 12))
    y, gram = x[:, 0] + rng.normal(size=80), x.T @ x
    coefficients = fit_ridge_coefficients(lambda vectors: vectors @ gram, (y @ x)[None], np.array([y @ y]), 80, 0.1)[0]
    penalties = (y @ x - gram @ coefficients) / coefficients
    assert 1 < penalties[0] < 100 and np.allclose(penalties, penalties[0])


def test_free_text_is_coded_in_time_sorted_table():
    table = make_listings_table()[["about", "sold", "y"]].sort_values("sold")
    assert cf.design(table, "y").importance.loc[0, "variable"] == "about_text"
