"""Profile the training distribution of each input, for drift detection."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import special

from crossframe.monitoring.batch_counts import sample_texts
from crossframe.monitoring.sampling_error import DRIFT_ALPHA
from crossframe.plan.bases import AnyBasisKey, Basis, get_token_basis
from crossframe.plan.spec import Profile
from crossframe.plan.tokens import find_unknown_texts, split_words
from crossframe.stats.quantiles import compute_quantile_edges
from crossframe.table.outlier_bounds import compute_outlier_bounds, get_extreme_quantiles, is_calendar_name
from crossframe.training.context import FitContext
from crossframe.utils.arrays import Floats, Ints

_MAX_COMMON_LEVELS = 20
_MIN_COMMON_LEVEL_ROWS = 5
_MIN_COMMON_LEVEL_FRACTION = 0.005
_BIN_COUNT = 10
_MIN_RUN_LENGTH = 50


def build_profile(context: FitContext, name: str, bases: Mapping[AnyBasisKey, Basis]) -> Profile:
    """`bases` are the plan's."""
    if context.inputs[name].type != "text":
        return _build_number_profile(context, name)
    profile = _build_level_profile(context, name)
    if (basis := get_token_basis(bases, name)) is None or not (
        texts := sample_texts(context.table.columns.levels[name])
    ):
        return profile
    # A text's own words are in the basis, so a new text is judged by the words that other sampled texts have.
    counts = Counter(word for text in texts for word in {*split_words(text, basis.separator)})
    recurring_tokens = tuple(token for token in basis.tokens if counts[token.strip()] > 1)
    return replace(
        profile,
        unknown_texts=float(np.mean(find_unknown_texts(texts, replace(basis, tokens=recurring_tokens)))),
        mode_fraction=Counter(texts).most_common(1)[0][1] / len(texts),
    )


def _build_number_profile(context: FitContext, name: str) -> Profile:
    summary = context.summary.numbers[name]
    sample, row_counts = summary.sample, summary.sums.counts[0]
    sample_size = len(sample)
    edges = compute_quantile_edges(sample, _BIN_COUNT)
    bin_counts = np.diff(np.searchsorted(sample, edges, "right"), prepend=0, append=sample_size)
    missing_fraction = float(row_counts[1] / row_counts.sum())
    profile = Profile(name, sample_size, missing_fraction, 0.0, (), edges, bin_counts / max(sample_size, 1))
    if not sample_size:
        return profile
    numbers = context.table.columns.numbers[name]
    is_nonstationary = _is_nonstationary(context, name) or (context.spec.time is None and _is_period_counter(numbers))
    is_date = context.inputs[name].type == "date"
    outlier_bounds = compute_outlier_bounds(*get_extreme_quantiles(sample), is_date, is_nonstationary)
    inlier_count = np.searchsorted(sample, outlier_bounds[1], "right") - np.searchsorted(sample, outlier_bounds[0])
    mode_count = np.diff(np.flatnonzero(sample[1:] != sample[:-1]), prepend=-1, append=sample_size - 1).max()
    profile = replace(
        profile,
        outlier_bounds=outlier_bounds,
        outlier_fraction=float(1 - inlier_count / sample_size),
        mode_fraction=float(mode_count / sample_size),
        is_nonstationary=is_nonstationary,
    )
    if (timeline := context.screen.timeline) is None:
        return profile
    values = numbers[timeline.rows]
    buckets = (values > edges[:, None]).view(np.uint8).sum(axis=0, dtype=np.uint8)
    buckets[np.isnan(values)] = len(bin_counts)
    return _add_time_variation(context, profile, buckets)


def _build_level_profile(context: FitContext, name: str) -> Profile:
    dictionary, counts = context.summary.levels[name].dictionary, context.screen.get_level_counts(name)
    row_count = float(counts.sum())
    if dictionary.null_count:
        counts = counts.copy()
        counts[dictionary.is_null().to_numpy(zero_copy_only=False)] = 0
    nonmissing_count = float(counts.sum())
    # Good-Turing estimate: unseen levels are as frequent as singletons. Pooled levels also count as unseen.
    unseen_count = (
        row_count if context.screen.is_id(name) else float(counts[counts <= context.settings.rare_count + 1].sum())
    )
    min_count = max(_MIN_COMMON_LEVEL_FRACTION * nonmissing_count, _MIN_COMMON_LEVEL_ROWS)
    common_indices = np.flatnonzero(counts >= min_count)
    common_indices = common_indices[np.argsort(-counts[common_indices], kind="stable")[:_MAX_COMMON_LEVELS]]
    common_counts = counts[common_indices]
    fractions = np.array([*common_counts.tolist(), nonmissing_count - common_counts.sum()]) / (nonmissing_count or 1)
    common_levels = tuple(dictionary.take(common_indices).to_pylist())
    missing_fraction, unseen_fraction = 1 - nonmissing_count / row_count, unseen_count / row_count
    profile = Profile(name, nonmissing_count, missing_fraction, unseen_fraction, common_levels, np.empty(0), fractions)
    profile = replace(profile, is_nonstationary=_is_nonstationary(context, name))
    if (timeline := context.screen.timeline) is None:
        return profile
    levels = context.table.columns.levels[name]
    level_buckets = pc.index_in(levels.dictionary, pa.array(common_levels, pa.large_string()))
    level_buckets = level_buckets.fill_null(len(common_levels)).to_numpy() + np.asarray(levels.dictionary.is_null())
    profile = replace(profile, new_level_rate=timeline.compute_new_level_rate(name))
    return _add_time_variation(context, profile, level_buckets[levels.codes[timeline.rows]])


def _is_nonstationary(context: FitContext, name: str) -> bool:
    """Return whether an input is expected to change with time.

    A calendar name, such as `year`, decides only if the values cannot, because they are constant.
    """
    screen, input_ = context.screen, context.inputs[name]
    if screen.roles[input_.column] in ("time", "metadata") or screen.is_nonstationary(name):
        return True
    return screen.is_constant(name) and is_calendar_name(input_.column)


def _is_period_counter(numbers: Floats) -> bool:
    """Return whether `numbers` has long constant runs that mostly increment by 1, like a day index."""
    if len(numbers) < 2 * _MIN_RUN_LENGTH or np.count_nonzero(np.diff(numbers[:_MIN_RUN_LENGTH])) > 2:
        return False
    steps = np.diff(numbers)
    steps = steps[steps != 0]
    return bool(1 < len(steps) < len(numbers) / _MIN_RUN_LENGTH and np.mean(steps == 1) > 0.6)


def _add_time_variation(context: FitContext, profile: Profile, buckets: Ints) -> Profile:
    """`buckets` has an element for each of the timeline's rows, and its last bucket is for missing values."""
    timeline = context.screen.timeline
    assert timeline is not None
    correlation, period_count = timeline.compute_intraclass_correlation(buckets)
    profile = replace(
        profile, intraclass_correlation=correlation, period_rows=context.summary.n_rows / max(period_count, 1)
    )
    counts = timeline.count_by_interval(buckets, len(profile.shares) + 1)
    if context.inputs[profile.input].type == "date" or not _is_heterogeneous(counts):
        return profile
    return replace(profile, interval_counts=counts, interval_times=timeline.list_interval_times())


def _is_heterogeneous(counts: Floats) -> bool:
    """Return whether a chi-square test finds that the intervals of `counts` [interval, bucket] differ."""
    counts = counts[:, counts.any(axis=0)]
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / max(counts.sum(), 1)
    degrees_of_freedom = np.prod(np.maximum(np.subtract(counts.shape, 1), 0))
    chi_square = ((counts - expected) ** 2 / expected).sum()
    return bool(degrees_of_freedom and special.chdtrc(degrees_of_freedom, chi_square) < DRIFT_ALPHA)
