"""The scikit-learn transformer."""

import re
from dataclasses import asdict
from inspect import Parameter
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse
from pydantic.fields import FieldInfo
from sklearn import get_config
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from crossframe.errors import CrossframeError, format_list
from crossframe.pipeline.design import design
from crossframe.plan.features import Feature
from crossframe.report.importance import compute_importance
from crossframe.serving.plan import Plan
from crossframe.settings import Settings
from crossframe.splits.folds import SplitChoice
from crossframe.table.checks import find_null_values, raise_if_invalid_rows
from crossframe.table.frame_adapter import FrameAdapter, collect_if_lazy, is_table
from crossframe.table.roles import Role
from crossframe.utils.arrays import Bools
from crossframe.utils.docstrings import add_field_docs
from crossframe.utils.names import make_output_names, make_unique_name

_LABEL_SETTINGS = ("label_delay", "label_time")
# `fit` receives the outcome and the weights as arrays, and a pipeline has the model. The rest serve retraining.
_EXCLUDED_SETTINGS = {"outcome", "weights", "key", "holdout", "skill_margin", "model", *_LABEL_SETTINGS}
_ALL_ROWS_REASON = (
    "A transformer must return every row, so it cannot leave out pending labels. "
    "Use crossframe.design, which does, or remove those rows and the later ones from X and y."
)
# scikit-learn forbids a dict as a default, so those fields default to None.
_FIELDS = {
    name: FieldInfo(annotation=field.annotation, default=None, description=field.description)
    if field.default_factory
    else field
    for name, field in Settings.model_fields.items()
    if name not in _EXCLUDED_SETTINGS
}
_DEFAULTS = {name: field.default for name, field in _FIELDS.items()}

_FIT_TRANSFORM_MISMATCH_REASON = (
    "fit_transform returns the cross-frame, which differs on purpose from fit(X, y).transform(X)"
)

# For `check_estimator(CrossFrameEncoder(), expected_failed_checks=...)`.
EXPECTED_FAILED_CHECKS = {
    "check_transformer_general": _FIT_TRANSFORM_MISMATCH_REASON,
    "check_transformer_data_not_an_array": _FIT_TRANSFORM_MISMATCH_REASON,
    "check_sample_weight_equivalence_on_dense_data": "duplicate rows span folds, unlike one weighted row",
}


class CrossFrameEncoder(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """crossframe as a scikit-learn transformer.

    `fit_transform(X, y)` returns the cross-frame, and differs on purpose from `fit(X, y).transform(X)`, which
    applies the plan and would leak y.

    Parameters
    ----------
    {fields}

    Attributes
    ----------
    plan_ : Plan
        The plan that `transform` applies. It is pickled in the plan file's format.
    score_frame_ : pandas.DataFrame
        A row for each derived column.
    dropped_ : dict of str to str
        The reason for each column that was dropped.
    split_ : SplitChoice
        The split that was used, and the reason.
    cv_ : CrossValidation
        The folds, as a splitter for the rows passed to `fit`. It has an entry per row, so it is not pickled.

    Examples
    --------
    >>> import pandas as pd, crossframe as cf
    >>> X, y = pd.DataFrame({"shop": ["a", "b"] * 10}), [10, 30, 12, 28] * 5
    >>> encoder = cf.CrossFrameEncoder(coders=["impact"], smoothing=0)
    >>> encoder.fit_transform(X, y).shape
    (20, 1)
    >>> encoder.transform(pd.DataFrame({"shop": ["b", "unseen"]})).tolist()
    [[9.0], [0.0]]
    """

    def __init__(self, **parameters: Any) -> None:
        for name in parameters.keys() - _DEFAULTS.keys():
            Settings().changed(**{name: None})  # Raises with a suggestion, unless `name` is a setting.
            remedy = (
                _ALL_ROWS_REASON
                if name in _LABEL_SETTINGS
                else "Pass y and sample_weight to fit, and put a model in the pipeline."
            )
            raise CrossframeError(f"{name} is not a parameter. {remedy}")
        self.__dict__.update(_DEFAULTS | parameters)

    add_field_docs(__init__, _FIELDS, [Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)])

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in super().__getstate__().items() if name != "cv_"}
        # As a dict, `split_` does not tie the pickle to an internal module path.
        return state | ({"split_": asdict(self.split_)} if "split_" in state else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = state | ({"split_": SplitChoice(**state["split_"])} if "split_" in state else {})
        super().__setstate__(_DEFAULTS | state)  # Older pickles lack the parameters added since.

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the plan. To train a model on these rows, use `fit_transform`.

        Parameters
        ----------
        X : pandas, Polars or Arrow table, or array
            The training rows.
        y : array-like, optional
            Their outcome: a column, several numeric ones, or scikit-survival's structured array.
        sample_weight : array-like, optional
            Their relative weights.
        groups : array-like, optional
            The values of `split_by`. If `split` is auto or stratified, it becomes grouped.

        Returns
        -------
        Self
            The fitted encoder.
        """
        self._fit_plan(X, y, sample_weight, groups)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Any:
        """Fit the plan, and return the cross-frame.

        Parameters
        ----------
        X : pandas, Polars or Arrow table, or array
            The training rows.
        y : array-like, optional
            Their outcome: a column, several numeric ones, or scikit-survival's structured array.
        sample_weight : array-like, optional
            Their relative weights.
        groups : array-like, optional
            The values of `split_by`. If `split` is auto or stratified, it becomes grouped.

        Returns
        -------
        array
            Each row encoded from the other folds, which differs from what `transform` returns for these rows.
        """
        return self._convert_output(self._fit_plan(X, y, sample_weight, groups))

    def transform(self, X: Any) -> Any:
        """Apply the plan to new rows. Named columns are matched by name, in any order.

        Parameters
        ----------
        X : pandas, Polars or Arrow table, or array
            New rows. On the training rows, the plan gives values that leak their outcomes.

        Returns
        -------
        array
            The derived columns.
        """
        check_is_fitted(self)
        is_matched_by_name = is_table(X) and hasattr(self, "feature_names_in_")
        return self._convert_output(
            self.plan_.prepare(X if is_matched_by_name else self._to_named_table(X, reset=False))
        )

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the output columns.

        Parameters
        ----------
        input_features : array-like of str, optional
            The names of the input columns, if `fit` received none. Otherwise they must equal `feature_names_in_`.

        Returns
        -------
        array of str
            The plan's columns.
        """
        check_is_fitted(self)
        fitted_names = self._get_input_names()
        input_names = self._get_input_names(input_features)
        if input_names == fitted_names:
            return np.array(self.plan_.columns, object)
        renames = dict(zip(fitted_names, map(str, input_names), strict=True))
        return np.array(_rename_output_columns(self.plan_, renames), object)

    @property
    def importance_(self) -> pd.DataFrame:
        """One row for each source column, strongest first."""
        check_is_fitted(self)
        return compute_importance(self.score_frame_, self._additions)

    @property
    def roles_(self) -> dict[str, Role]:
        """The role of each source column: `input`, `time`, `group`, `id` or `metadata`."""
        check_is_fitted(self)
        return dict(self.plan_.roles)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def _fit_plan(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> Any:
        """Append the array arguments to X as columns, run the design, and return the cross-frame."""
        table = FrameAdapter(self._to_named_table(X, reset=True))
        if table.n_rows < 2:
            raise CrossframeError(f"X has {table.n_rows} sample(s), and at least 2 are needed.")
        settings = {name: value for name, value in self.get_params(deep=False).items() if value is not None}
        used_names = {name.lower() for name in table.labels}
        role_columns = {}
        roles = {"weights": ("sample_weight", sample_weight), "split_by": ("groups", groups)}
        if fields := getattr(getattr(y, "dtype", None), "names", None):  # scikit-survival's format.
            if len(fields) != 2:
                raise CrossframeError(
                    f"A structured y has two fields, the event and then the time, not {format_list(fields)}."
                )
            roles["duration"] = ("duration", y[fields[1]])
            y = y[fields[0]]
            settings["kind"] = "survival" if settings["kind"] == "auto" else settings["kind"]
        for role, (argument, values) in roles.items():
            if values is not None:
                settings[role] = make_unique_name(argument, used_names)
                role_columns[settings[role]] = _to_aligned_series(values, argument, X, table.n_rows)
        outcomes = {
            make_unique_name(name, used_names): _to_aligned_series(values, "y", X, table.n_rows)
            for name, values in _split_targets(y).items()
        }
        for name, values in outcomes.items():
            _reject_missing_outcomes(find_null_values(FrameAdapter(values.to_frame(name)), name))
        settings["outcome"] = list(outcomes)
        if groups is not None and settings["split"] in ("auto", "stratified"):
            settings["split"] = "grouped"
        result = design(table.add_columns(outcomes | role_columns), settings=Settings(**settings))
        # Text such as "NA" is missing only once it is parsed.
        _reject_missing_outcomes(np.bincount(result.row_indices, minlength=table.n_rows) == 0)
        self.plan_ = result.plan
        self.score_frame_ = result.score_frame
        self._additions = result._drop_column_importance  # Saved pickles use this attribute name.
        self.split_ = result.split
        self.cv_ = result.cv
        self.dropped_ = result.dropped
        return result.cross_frame

    def _to_named_table(self, X: Any, reset: bool) -> Any:
        """Validate X, and return it as a table with the plan's column names: those of X, or x0, x1 and so on."""
        if not is_table(X := collect_if_lazy(X)):
            rows = np.array(X, object) if isinstance(X, list) else X
            X = check_array(rows, dtype=None, ensure_all_finite=False, estimator=self)
        elif len({isinstance(label, str) for label in FrameAdapter(X).labels.values()}) > 1:
            X = X.rename(columns=str)
        validate_data(self, X, reset=reset, skip_check_array=True)
        if not is_table(X):
            X = pd.DataFrame(X, copy=False).infer_objects()
        if isinstance(X, pd.DataFrame):
            return X.set_axis(self._get_input_names(), axis=1)
        return X

    def _get_input_names(self, input_features: Any = None) -> list[Any]:
        """Return `input_features` after validation, or else `feature_names_in_`, or else x0, x1 and so on."""
        return list(OneToOneFeatureMixin.get_feature_names_out(self, input_features))

    def _get_output_container(self) -> str:
        """Return the container that `set_output` or the global configuration selects, such as "default"."""
        # scikit-learn has no public getter, and `clone` copies no other attribute that could record `set_output`.
        output_config = getattr(self, "_sklearn_output_config", {})
        return str(output_config.get("transform", get_config()["transform_output"]))

    def _convert_output(self, table: Any) -> Any:
        if self.plan_.sparse and not self.plan_.keep:
            frame = FrameAdapter(table)
            columns = [scipy.sparse.csc_array(frame.get_column(name).to_numpy()[:, None]) for name in frame.labels]
            return scipy.sparse.hstack(columns, format="csr")
        if self.plan_.keep and self._get_output_container() != "default":
            # With a kept text column, an array would have dtype object, and so would every column made from it.
            return table if isinstance(table, pd.DataFrame) else table.to_pandas()
        return (table.to_pandas() if isinstance(table, pa.Table) else table).to_numpy()


add_field_docs(CrossFrameEncoder, _FIELDS)


def _rename_output_columns(plan: Plan, renames: dict[str, str]) -> list[str]:
    """Return the plan's output names as they would be if its inputs were renamed by `renames`."""

    def rename_sources(feature: Feature) -> str:
        # A derived name starts with its source's name. A pair's second source follows `_x_`.
        sources = "|".join(feature.columns[:2])
        pattern = rf"(^|(?<=_x_))({sources})(?=_|$)"
        return re.sub(pattern, lambda match: renames[match[2]], feature.name, count=len(feature.columns))

    passthrough_names = [renames.get(name, name) for name in plan.keep]
    derived_names = make_output_names(list(map(rename_sources, plan.features)), (), passthrough_names)
    return [*derived_names, *passthrough_names]


def _reject_missing_outcomes(is_missing: Bools) -> None:
    raise_if_invalid_rows(is_missing, "The outcome y", "missing (NaN)", _ALL_ROWS_REASON)


def _split_targets(y: Any) -> dict[str, Any]:
    """Return the columns of `y` by name."""
    if y is None:
        return {}
    if is_table(y) and y.shape[1] > 1:
        return {name: y[label] for name, label in FrameAdapter(y).labels.items()}
    array = y if hasattr(y, "shape") else np.asarray(y, object)
    if len(array.shape) == 2 and array.shape[1] > 1:
        return {f"y{index}": column for index, column in enumerate(array.T)}
    return {"y": y}


def _to_aligned_series(values: Any, argument: str, X: Any, row_count: int) -> "pd.Series[Any]":
    """Return `values` as a Series aligned with X by position. Raise if both have an index and the two differ."""
    has_indexes = isinstance(X, pd.DataFrame) and isinstance(values, pd.Series | pd.DataFrame)
    if has_indexes and len(values) == row_count and not values.index.equals(X.index):
        raise CrossframeError(
            f"X and {argument} have different indexes, so their rows may not match. "
            f"Align them with {argument}.loc[X.index], or pass an array to pair them by position."
        )
    array = np.asarray(values, object if isinstance(values, list) else None)
    if array.shape not in ((row_count,), (row_count, 1)):
        raise CrossframeError(
            f"{argument} has shape {array.shape}, but X has {row_count:,} rows. Give one value per row."
        )
    column: Any = values.squeeze(axis=1) if isinstance(values, pd.DataFrame) else values
    if isinstance(getattr(column, "dtype", None), pd.api.extensions.ExtensionDtype):  # Keep a categorical dtype.
        return pd.Series(pd.array(column))
    return pd.Series(array.ravel(), copy=False).infer_objects()
