"""Check the invariants of a deserialized plan, which a file written by another program may violate."""

from typing import assert_never

import numpy as np

from crossframe.parsing.time_zones import compute_zone_offsets
from crossframe.plan.bases import (
    AnyBasisKey,
    BinBasis,
    GridBasis,
    KnotBasis,
    LevelBasis,
    PairBasis,
    TokenBasis,
    WordBasis,
)
from crossframe.plan.expressions import TextLength, get_leaves
from crossframe.plan.features import ExpressionTerm, Indicator, Lookup, Number, Term
from crossframe.plan.spec import PlanSpec, Profile, collect_basis_keys
from crossframe.table.inputs import Input
from crossframe.utils.arrays import Floats


def is_consistent(plan: PlanSpec) -> bool:
    """Whether the plan's inputs, bases, features and profiles agree. A dangling reference raises KeyError."""
    inputs = {input_.name: input_ for input_ in plan.inputs}
    return (
        len(set(plan.columns)) == len(plan.columns)
        and len(plan.sketch.hashes) == len(plan.sketch.counts)
        and all(_is_valid_basis(plan, inputs, key) for key in collect_basis_keys(plan.features))
        and all(_is_valid_term(plan, inputs, term) for feature in plan.features for term in feature.terms)
        and all(len(compute_zone_offsets(input_.zone)) for input_ in plan.inputs if input_.zone is not None)
        and all(_is_valid_profile(inputs[profile.input], profile) for profile in plan.profiles)
    )


def _is_valid_basis(plan: PlanSpec, inputs: dict[str, Input], key: AnyBasisKey) -> bool:
    match basis := plan.axes[key]:
        case LevelBasis():
            return key.kind == "levels" and (inputs[basis.input].type == "text" or inputs[basis.input].coded)
        case BinBasis():
            return (
                key.kind in ("bins", "coarse", "missing")
                and len(basis.edges) < 250
                and _are_valid_breakpoints(inputs[basis.input], basis.edges)
            )
        case KnotBasis():
            return (
                key.kind in ("knots", "fine", "neighbours", "periods")
                and len(basis.knots) > 0
                and _are_valid_breakpoints(inputs[basis.input], basis.knots)
            )
        case PairBasis():
            left, right = plan.axes[basis.left], plan.axes[basis.right]
            return (
                basis.width == right.size
                and basis.index.is_unique
                and {left.kind, right.kind} <= {"levels", "bins", "pair"}
            )
        case WordBasis():
            return key.kind == "words" and inputs[basis.input].type == "text" and basis.size > 0
        case TokenBasis():
            is_text = key.kind in ("tokens", "tags") and inputs[basis.input].type == "text"
            return is_text and 0 < basis.size == len(basis.bucket_by_value)
        case GridBasis():
            ranges = zip(key.inputs, basis.low, basis.high, strict=True)
            return (
                key.kind == "grid"
                and all(_are_valid_breakpoints(inputs[name], np.array(bounds)) for name, *bounds in ranges)
                and len(basis.steps) > 0
                and 0 < basis.size == len(basis.bucket_by_value)
            )
        case _:
            assert_never(basis)


def _are_valid_breakpoints(input_: Input, points: Floats) -> bool:
    is_sorted = points.ndim == 1 and np.isfinite(points).all() and (np.diff(points) >= 0).all()
    return input_.type != "text" and bool(is_sorted)


def _is_valid_term(plan: PlanSpec, inputs: dict[str, Input], term: Term) -> bool:
    match term:
        case Number():
            return inputs[term.input].type != "text" and (term.low is None) == (term.high is None)
        case ExpressionTerm():
            leaves = get_leaves(term.expression)
            return (
                all(inputs[leaf].type != "text" for leaf in leaves if isinstance(leaf, str))
                and all(inputs[leaf.input].type == "text" for leaf in leaves if isinstance(leaf, TextLength))
                and (term.low is None) == (term.high is None)
            )
        case Indicator():
            return 0 <= term.bucket < plan.axes[term.basis].size
        case Lookup():
            return bool(term.table.shape[1] == plan.axes[term.basis].size)
        case _:
            assert_never(term)


def _is_valid_profile(input_: Input, profile: Profile) -> bool:
    bucket_count = 1 + len(profile.common if input_.type == "text" else profile.edges)
    interval_count = max(len(profile.interval_times) - 1, 0)
    return (len(profile.shares), len(profile.interval_counts)) == (bucket_count, interval_count)
