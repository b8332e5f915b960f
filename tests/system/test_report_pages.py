"""Reports in a real browser, at phone and desktop widths."""

import pytest
from harness import CHROMIUM, open_browser_page
from helpers import make_mixed_table

import crossframe as cf

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium: put chromium on PATH")

# Returns each text node that is under 12 px, overflows the window or its box, or overlaps the previous one.
FIND_LAYOUT_FAULTS = """() => {
  document.querySelectorAll("details").forEach(part => part.open = true);
  const faults = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range();
  let earlier = [];
  while (texts.nextNode()) {
    const text = texts.currentNode;
    if (!text.data.trim()) continue;
    let box = text.parentElement;
    while (getComputedStyle(box).display == "inline") box = box.parentElement;
    range.selectNode(text);
    const lines = [...range.getClientRects()], {left, right} = box.getBoundingClientRect();
    const outside = lines.some(a => a.left < Math.max(left, 0) - 1 || a.right > Math.min(right, innerWidth) + 1);
    const shared = (a, b, start, end) => Math.min(a[end], b[end]) - Math.max(a[start], b[start]) > 5;
    const overlaps = lines.some(a => earlier.some(b => shared(a, b, "left", "right") && shared(a, b, "top", "bottom")));
    if (outside || overlaps || parseFloat(getComputedStyle(box).fontSize) < 12) faults.push(text.data.trim());
    earlier = lines;
  }
  return document.documentElement.scrollWidth > innerWidth ? ["the page is too wide", ...faults] : faults;
}"""
LONG_NAME = "What_would_you_call_the_part_of_the_country_that_you_live_in_now_and_why"


def make_long_label_table(kind):
    table = make_mixed_table(1500, kind=kind).rename(columns={"colour": LONG_NAME})
    table["shop"] = "Director Department of Transportation and General Services, " + table["shop"]
    y = table["y"] * 1_234_567 if kind == "numeric" else table["y"]
    labelled_outcome = y + " class with a long name " + (table["code"] % 4).astype(str) if kind == "multiclass" else y
    return table.assign(y=labelled_outcome, size=table["size"] * 1e7)


@pytest.fixture(scope="module")
def page():
    with open_browser_page() as page:
        yield page


@pytest.mark.parametrize("kind", ["numeric", "binary", "multiclass"])
def test_report_text_is_not_clipped_or_overlapping(kind, page, tmp_path):
    table = make_long_label_table(kind)
    result = cf.design(table, "y")
    result.report(tmp_path / "report.html", since=cf.design(table[:700], "y", coders=["clean"]))
    page.goto((tmp_path / "report.html").as_uri())
    assert {*result.importance["source"]} <= {*page.get_by_role("heading", level=3).all_inner_texts()}
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate(FIND_LAYOUT_FAULTS) == []
    page.add_style_tag(content=".levels span { white-space: nowrap; overflow: hidden }")
    assert any("Director" in text for text in page.evaluate(FIND_LAYOUT_FAULTS))
