"""The array back end, which computes feature values for the cross-frame and for new data."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, assert_never

import numpy as np
import pandas as pd
import pyarrow as pa

from crossframe import limits
from crossframe.plan.backends.buckets import BucketIndex, ChunkIndex
from crossframe.plan.bases import BinBasis, GridBasis, KnotBasis, LevelBasis, PairBasis, TokenBasis, WordBasis
from crossframe.plan.expressions import (
    MAX_OPERAND_MAGNITUDE,
    MIN_OPERAND_MAGNITUDE,
    OPERATORS,
    Expression,
    Leaf,
    TextLength,
    evaluate_expression,
)
from crossframe.plan.features import ExpressionTerm, Feature, Indicator, Lookup, Number, Term
from crossframe.plan.spec import PlanSpec
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.inputs import EncodedColumns, read_inputs
from crossframe.utils.arrays import Floats, Ints, gather_values, make_chunk_slices
from crossframe.utils.parallel import map_parallel

_VALUES_PER_CHUNK = 15_000_000
_MIN_CHUNK_ROWS = 10_000  # Each chunk has a per-column overhead, here and in Parquet.


def apply_plan(plan: PlanSpec, frame: FrameAdapter, index: BucketIndex | None = None) -> Any:
    """Prepare a table without checking it for training rows."""
    derived = assemble_features(plan.features, index or build_bucket_index(plan, frame), None, plan.dtype, plan.sparse)
    return frame.build_output(derived, (name for name in plan.keep if name in frame.labels))


def build_bucket_index(plan: PlanSpec, frame: FrameAdapter) -> BucketIndex:
    frame.require_columns(plan.required, "needed by the plan")
    return BucketIndex(read_inputs(frame, plan.used_inputs), plan.axes.__getitem__)


def check_output_size(n_rows: int, column_count: int) -> None:
    hint = "Use fewer coders, raise min_fraction, or use the flows, which write in chunks."
    limits.check_limit(
        n_rows * column_count, limits.MAX_OUTPUT_VALUES, f"output values ({n_rows:,} rows by {column_count:,})", hint
    )


def assemble_in_chunks(
    features: Sequence[Feature], index: BucketIndex, training_set: Ints | None, dtype: str
) -> Iterator[tuple[slice, pd.DataFrame]]:
    """Yield (row slice, feature values) in chunks of bounded size. An empty table yields one empty chunk."""
    chunk_rows = max(_VALUES_PER_CHUNK // max(len(features), 1), _MIN_CHUNK_ROWS)
    for start in range(0, max(index.n_rows, 1), chunk_rows):
        chunk = slice(start, start + chunk_rows)
        chunk_features = [
            feature
            if feature.leave_one_out_values is None
            else replace(feature, leave_one_out_values=feature.leave_one_out_values[chunk])
            for feature in features
        ]
        yield (
            chunk,
            assemble_features(
                chunk_features,
                ChunkIndex(index, chunk),
                None if training_set is None else training_set[chunk],
                dtype,
                sparse=False,
            ),
        )


def assemble_features(
    features: Sequence[Feature], index: BucketIndex, training_set: Ints | None, dtype: str, sparse: bool
) -> pd.DataFrame:
    """Evaluate each row with its training set's tables. Threads write the columns in place into one block."""
    n_rows = index.n_rows
    dense_features = [
        feature
        for feature in features
        if not (sparse and isinstance(feature.terms[0], Indicator) and feature.scaling is None)
    ]
    check_output_size(n_rows, len(dense_features))
    # Arrow's memory pool reuses memory freed by reading and by earlier calls, whereas NumPy would allocate more.
    buffer = pa.allocate_buffer(len(dense_features) * n_rows * np.dtype(dtype).itemsize)
    block = np.frombuffer(buffer, dtype).reshape(len(dense_features), n_rows)

    def write_column(feature_index: int) -> None:
        if dtype == "float64":
            compute_feature_values(dense_features[feature_index], index, training_set, block[feature_index])
        else:
            float32_max = np.finfo(np.float32).max
            block[feature_index] = compute_feature_values(dense_features[feature_index], index, training_set).clip(
                -float32_max, float32_max
            )

    # Interleaving the two halves keeps threads from waiting for the same basis.
    map_parallel(
        write_column,
        sorted(range(len(dense_features)), key=lambda feature_index: feature_index % (len(dense_features) // 2 + 1)),
        n_rows,
    )
    frame = pd.DataFrame(block.T, columns=[feature.name for feature in dense_features], copy=False)
    if len(dense_features) == len(features):
        return frame

    def build_column(feature: Feature) -> Any:
        if feature.name in frame:
            return frame[feature.name]
        return pd.arrays.SparseArray(compute_feature_values(feature, index, training_set).astype(dtype), fill_value=0)

    return pd.DataFrame({feature.name: build_column(feature) for feature in features}, copy=False)


def compute_feature_values(
    feature: Feature, index: BucketIndex, training_set: Ints | None = None, out: Floats | None = None
) -> Floats:
    out = np.empty(index.n_rows) if out is None else out
    if feature.leave_one_out_values is None:
        sum_terms(feature, index, training_set, out)
    else:
        out[:] = feature.leave_one_out_values
    if feature.scaling is not None:
        center, slope = feature.scaling[0 if training_set is None else training_set].T
        with np.errstate(over="ignore"):
            out -= center
            out *= slope
        np.nan_to_num(out, copy=False)
    if feature.bounds is not None:
        np.clip(out, *feature.bounds, out=out)
    return out


def sum_terms(feature: Feature, index: BucketIndex, training_set: Ints | None, out: Floats | None = None) -> Floats:
    """Return the feature's unscaled values, using each row's training set."""
    out = np.empty(index.n_rows) if out is None else out
    first_term, *remaining_terms = feature.terms
    _write_term(first_term, index, training_set, out)
    if remaining_terms:
        addend = np.empty_like(out)
        for term in remaining_terms:
            _write_term(term, index, training_set, addend)
            out += addend
    return out


def compute_expression_values(expression: Expression, columns: EncodedColumns) -> Floats:
    """Return the expression's value for each row, with NaN for missing."""

    def limit_operand(values: Floats) -> Floats:
        magnitudes = np.abs(values)
        return np.where(
            magnitudes < MIN_OPERAND_MAGNITUDE, 0.0, np.where(magnitudes <= MAX_OPERAND_MAGNITUDE, values, np.nan)
        )

    def evaluate_leaf(leaf: Leaf) -> Floats:
        if isinstance(leaf, TextLength):
            levels = columns.levels[leaf.input].take(slice(None))
            counts = [np.nan if text is None else leaf(text) for text in levels.dictionary.to_pylist()]
            return np.array(counts, np.float64)[levels.codes]
        return limit_operand(
            columns.numbers[leaf] if isinstance(leaf, str) else np.full(columns.n_rows, leaf, np.float64)
        )

    with np.errstate(divide="ignore", invalid="ignore"):
        return evaluate_expression(
            expression, evaluate_leaf, lambda operator, left, right: limit_operand(OPERATORS[operator](left, right))
        )


def _write_term(term: Term, index: BucketIndex, training_set: Ints | None, out: Floats) -> None:
    match term:
        case Number() | ExpressionTerm():
            columns = index.columns
            numbers = (
                columns.numbers[term.input]
                if isinstance(term, Number)
                else compute_expression_values(term.expression, columns)
            )
            out[:] = numbers
            out[np.flatnonzero(np.isnan(numbers))] = term.fill
            if term.low is not None:
                np.clip(out, term.low, term.high, out=out)
        case Indicator():
            np.equal(index.get_buckets(term.basis), term.bucket, out=out)
        case Lookup():
            _write_lookup(term, index, None if len(term.table) == 1 else training_set, out)
        case _:
            assert_never(term)


def _write_lookup(term: Lookup, index: BucketIndex, training_set: Ints | None, out: Floats) -> None:
    positions = index.get_buckets(term.basis)
    match basis := index.get_basis(term.basis):
        case KnotBasis():
            increments = np.diff(term.table, append=0)
            for chunk in make_chunk_slices(len(out), 4):
                lower_knots, chunk_values = positions[chunk].astype(np.intp), out[chunk]
                np.subtract(positions[chunk], lower_knots, out=chunk_values)
                if training_set is not None:
                    lower_knots += training_set[chunk] * np.intp(basis.size)
                chunk_values *= increments.take(lower_knots)
                chunk_values += term.table.take(lower_knots)
        case LevelBasis() | BinBasis() | PairBasis() | WordBasis() | TokenBasis() | GridBasis():
            gather_values(index.project_table(term.basis, term.table), positions, training_set, out)
        case _:
            assert_never(basis)
