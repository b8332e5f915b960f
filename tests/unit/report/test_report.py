import re
from html import unescape

import pytest
from helpers import ROOT, make_mixed_table, make_noise_table

import crossframe as cf


@pytest.fixture
def render_text(tmp_path):
    def render(result, **options):
        result.report(tmp_path / "report.html", **options)
        page = re.sub("(?s)<style>.*</style>", "", (tmp_path / "report.html").read_text())
        assert not re.search(r"<script|<link|src=|href=\"[^#]|\bnan\b", page)
        return " ".join(unescape(re.sub("<[^>]+>", " ", page)).split())

    return render


def test_report_shows_interaction(render_text):
    text = render_text(cf.design(cf.read_table(ROOT / "examples/orders.csv"), "spend"))
    assert re.search(
        r"channel interacts with product .* Interactions and formulas .* product x channel Difference in", text
    )


def test_report_handles_noise_and_missing_outcome(render_text):
    assert "No column has a significant effect" in render_text(cf.design(make_noise_table(300, 5, seed=1), "y"))
    assert "no outcome" in render_text(cf.design(make_mixed_table(100)))


@pytest.mark.parametrize("column", ["shop", "size"])
def test_plot_effects_renders_png(column):
    table = make_mixed_table(kind="multiclass").replace({"shop": {"s1": "$\\nonsense$"}})
    figure = cf.design(table, "y", coders=["logit"]).plot_effects(column, "c")
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert "“c”" in figure.axes[-1].get_xlabel()
    assert len(figure.axes) == (2 if column == "size" else 1)  # A curve, and its missing values.
