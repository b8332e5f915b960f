"""Consistency of the docs with the code."""

import re

import yaml
from helpers import DOC_PAGES, ROOT, extract_code_blocks

from crossframe.coders.registry import BUILT_IN_CODERS
from crossframe.deployments.config import Config


def test_config_examples_are_valid():
    assert [list(Config(**yaml.safe_load(block)).datasets) for block in extract_code_blocks("yaml")] == [["orders"]] * 2


def test_reference_names_every_coder():
    page = (ROOT / "docs/reference.md").read_text()
    assert [coder.name for coder in BUILT_IN_CODERS if f"`{coder.name}`" not in page] == []


def test_link_targets_exist():
    links = [page.parent / link for page in DOC_PAGES for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []
