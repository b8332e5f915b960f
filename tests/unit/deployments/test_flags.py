"""The syntax that flags derive from field types."""

import argparse

import pytest

import crossframe as cf
from crossframe.deployments.cli.flags import add_flags, apply_flags
from crossframe.utils.models import Model


def parse_flags(base, arguments, prefix=""):
    parser = argparse.ArgumentParser()
    add_flags(parser, "flags", type(base), prefix)
    return apply_flags(base, parser.parse_args(arguments.split()))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--scale --folds 3", {"scale": True, "folds": 3}),
        ("--outcome a,b --outcome c", {"outcome": ["a,b", "c"]}),
        ("--positive-class true", {"positive_class": "true"}),
        ("--variables a,b --variables c", {"variables": ["a", "b", "c"]}),
        ("--quantiles 0.1,0.9", {"quantiles": [0.1, 0.9]}),
        ("--pairs a:b,c:d", {"pairs": [("a", "b"), ("c", "d")]}),
        ("--types a=text,b=date", {"types": {"a": "text", "b": "date"}}),
        ("--impute median", {"impute": "median"}),
        ("--impute a=0", {"impute": {"a": 0}}),
        ("--time false", {"time": False}),
        ("--time true", {"time": "true"}),
        ("--prune", {"prune": True}),
        ("--prune 0.01", {"prune": 0.01}),
    ],
)
def test_flags_match_keywords(arguments, expected):
    base = cf.Settings(outcome="y")
    assert parse_flags(base, arguments) == base.changed(**expected)


def test_flag_metadata_overrides_prefixed_name():
    limits = parse_flags(cf.DriftLimits(), "--max-shift 0.3 --column-limits a.b.shift=0.5 --ignore-drift c", "max-")
    assert limits == cf.DriftLimits(shift=0.3, columns={"a.b": {"shift": 0.5}}, ignore=["c"])


def test_missing_separator_error_shows_metavar():
    with pytest.raises(cf.CrossframeError, match=r"--coordinates cannot be 'a'\. Write LATITUDE:LONGITUDE"):
        parse_flags(cf.Settings(outcome="y"), "--coordinates a")


def test_new_field_needs_no_flag_declaration():
    class Options(Model):
        sizes: dict[str, int] | None = None

    assert parse_flags(Options(), "--sizes a=1,b=2").sizes == {"a": 1, "b": 2}
