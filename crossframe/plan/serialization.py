"""The plan file: one line of JSON, with a format version and a checksum. See docs/plan-format.md."""

import hashlib
import re
from dataclasses import asdict
from typing import Annotated, Any, Literal, assert_never, cast, get_args

import numpy as np
import pyarrow as pa
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)
from pydantic_core import to_json

from crossframe import limits
from crossframe.errors import CrossframeError, format_value
from crossframe.io.credentials import redact_secrets
from crossframe.io.paths import AnyPath, get_filesystem, read_bytes, to_absolute, write_bytes
from crossframe.migrations import derive_profile_fields, derive_roles, upgrade_profile
from crossframe.parsing.formats import PARSE_FORMAT_KEYS
from crossframe.plan.bases import (
    AnyBasisKey,
    Basis,
    BasisKey,
    BasisKind,
    BinBasis,
    GridBasis,
    GridKey,
    KnotBasis,
    LevelBasis,
    PairBasis,
    PairKey,
    TokenBasis,
    WordBasis,
    flatten_key,
)
from crossframe.plan.consistency import is_consistent
from crossframe.plan.features import ExpressionTerm, Feature, Indicator, Lookup, Number, Term
from crossframe.plan.spec import PlanSpec, Profile, collect_basis_keys
from crossframe.table.hashing import Sketch
from crossframe.table.inputs import Input
from crossframe.table.outcome import Outcome
from crossframe.table.roles import Role

FORMAT_VERSION = 3
_HEADER_PATTERN = re.compile(rb'\{"format":"crossframe-plan","version":(\d{1,9}),')
_BODY_PATTERN = re.compile(rb'"sha256":"([0-9a-f]{64})","plan":(.*)\}\s*', re.DOTALL)
# The fields whose key in the file differs from their name.
_KEY_BY_FIELD = PARSE_FORMAT_KEYS | {
    "basis": "axis",
    "bucket": "cell",
    "intraclass_correlation": "clumping",
    "is_nonstationary": "follows_time",
    "is_normalized": "tidied",
    "measure": "of",
    "mode_fraction": "peak",
    "new_level_rate": "turnover",
    "outlier_bounds": "fences",
    "outlier_fraction": "outside",
}


def _get_key(field_name: str) -> str:
    return _KEY_BY_FIELD.get(field_name, field_name)


def _to_document(value: Any) -> dict[str, Any]:
    """Convert a dataclass, and those in its fields, to a dict with the file's keys."""
    return asdict(value, dict_factory=lambda items: {_get_key(name): item for name, item in items})


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True, alias_generator=_get_key)


class _BasisModel(_StrictModel):
    key: tuple[str, ...] = Field(min_length=2)
    kind: Literal["levels", "bins", "knots", "pair", "words", "tokens", "grid"]
    values: list[Any]
    width: int | None = None
    folded: bool = False
    separator: str | None = Field(default=None, min_length=1, max_length=1)
    lengths: tuple[PositiveInt, ...] = ()
    low: tuple[float, float] = (0, 0)
    high: tuple[float, float] = (0, 0)
    steps: tuple[tuple[PositiveFloat, PositiveFloat], ...] = ()


class _IndicatorModel(_StrictModel):
    kind: Literal["indicator"]
    basis: tuple[str, ...]
    bucket: int


class _LookupModel(_StrictModel):
    kind: Literal["lookup"]
    basis: tuple[str, ...]
    table: list[float]


class _FeatureModel(_StrictModel):
    name: str
    columns: tuple[str, ...]
    coder: str
    target: int | None
    per_fit: bool
    scaling: tuple[float, float] | None
    bounds: tuple[float, float] | None = None
    terms: list[Annotated[Number | ExpressionTerm | _IndicatorModel | _LookupModel, Field(discriminator="kind")]] = (
        Field(min_length=1)
    )


class _ProfileModel(_StrictModel):
    input: str
    rows: float
    missing: float
    unseen: float
    common: tuple[str, ...]
    edges: list[float]
    shares: list[float]
    outlier_bounds: tuple[float, float] | None
    outlier_fraction: float
    mode_fraction: float
    is_nonstationary: bool
    new_level_rate: float
    intraclass_correlation: float
    period_rows: float
    interval_counts: list[list[NonNegativeFloat]]
    interval_times: tuple[float, ...]
    unknown_texts: float

    _upgrade = model_validator(mode="before")(upgrade_profile)


class _SketchModel(_StrictModel):
    inputs: tuple[str, ...]
    hashes: list[str] = Field(min_length=1)
    counts: list[int]


class _PlanModel(_StrictModel):
    outcome: Outcome
    inputs: tuple[Input, ...]
    axes: list[_BasisModel]
    features: list[_FeatureModel]
    keep: tuple[str, ...]
    dtype: Literal["float64", "float32"]
    sparse: bool
    training_rows: int = Field(gt=0)
    profiles: list[_ProfileModel]
    sketch: _SketchModel
    roles: dict[str, Role] | None = None


def serialize_plan(plan: PlanSpec) -> bytes:
    sketch = plan.sketch
    document = {
        "outcome": plan.outcome,
        "inputs": list(map(_to_document, plan.inputs)),
        "axes": [_serialize_basis(key, plan.axes[key]) for key in collect_basis_keys(plan.features)],
        "features": [_serialize_feature(feature) for feature in plan.features],
        "keep": plan.keep,
        "dtype": plan.dtype,
        "sparse": plan.sparse,
        "training_rows": plan.training_rows,
        "profiles": list(map(_to_document, plan.profiles)),
        "sketch": asdict(sketch) | {"hashes": [f"{row_hash:016x}" for row_hash in sketch.hashes.tolist()]},
        "roles": plan.roles,
    }
    body = to_json(document, fallback=lambda array: array.tolist())
    header = f'{{"format":"crossframe-plan","version":{FORMAT_VERSION},"sha256":"{hashlib.sha256(body).hexdigest()}",'
    _check_size(len(body))
    return b"".join([header.encode(), b'"plan":', body, b"}\n"])


def write_plan(plan: PlanSpec, path: AnyPath) -> None:
    try:
        write_bytes(path, serialize_plan(plan))
    except OSError as error:
        raise CrossframeError(
            f"Cannot save the plan to {format_value(redact_secrets(str(path)))}: {error.strerror}."
        ) from error


def read_plan[PlanType: PlanSpec](cls: type[PlanType], path: AnyPath) -> PlanType:
    path, name = to_absolute(path), repr(redact_secrets(str(path)))
    try:
        _check_size(get_filesystem(path).size(path))
        content = read_bytes(path)
    except OSError as error:
        raise CrossframeError(f"Cannot read the plan {name}: {error.strerror or 'no such file'}.") from None
    return deserialize_plan(cls, content, name)


def deserialize_plan[PlanType: PlanSpec](cls: type[PlanType], content: bytes, name: str) -> PlanType:
    """Parse and validate a plan file's `content`. `name` identifies the file in error messages."""
    if not (header := _HEADER_PATTERN.match(content)):
        raise CrossframeError(f"{name} is not a crossframe plan, or is damaged. Pass a file written by Plan.save.")
    if int(header[1]) > FORMAT_VERSION:
        raise CrossframeError(
            f"{name} is in plan format {int(header[1])}, newer than this release reads ({FORMAT_VERSION}). "
            "Upgrade crossframe."
        )
    body = _BODY_PATTERN.fullmatch(content, header.end())
    problem = "its checksum does not match"
    if body and hashlib.sha256(body[2]).hexdigest().encode() == body[1]:
        try:
            plan = _build_plan(cls, _PlanModel.model_validate_json(body[2]))
            if is_consistent(plan):
                return plan
            problem = "its inputs, axes and features are inconsistent"
        except ValidationError as error:
            detail = error.errors()[0]
            problem = f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}"
        except (ValueError, TypeError, KeyError, ArithmeticError, pa.ArrowException) as error:
            problem = repr(error)
    raise CrossframeError(f"The plan {name} is damaged ({problem}). Restore it from a copy, or train again.")


def _check_size(size: int) -> None:
    limits.check_limit(size, limits.MAX_PLAN_FILE_BYTES, "bytes in a plan file", "Pool rare levels with rare_count.")


def _serialize_basis(key: AnyBasisKey, basis: Basis) -> dict[str, Any]:
    common_fields = {"key": flatten_key(key), "kind": basis.kind}
    match basis:
        case LevelBasis():
            return common_fields | {"values": basis.levels.to_pylist()}
        case BinBasis():
            return common_fields | {"values": basis.edges}
        case KnotBasis():
            return common_fields | {"values": basis.knots}
        case PairBasis():
            return common_fields | {"values": basis.keys, "width": basis.width}
        case WordBasis():
            return common_fields | {"values": basis.substrings, "folded": basis.is_casefolded}
        case TokenBasis():
            return common_fields | {"values": basis.tokens, "separator": basis.separator, "lengths": basis.lengths}
        case GridBasis():
            return common_fields | {"values": basis.nodes, "low": basis.low, "high": basis.high, "steps": basis.steps}
        case _:
            assert_never(basis)


def _serialize_term(term: Term) -> dict[str, Any]:
    match term:
        case Number() | ExpressionTerm():
            return _to_document(term)
        case Indicator():
            return {"axis": flatten_key(term.basis), "cell": term.bucket, "kind": term.kind}
        case Lookup():
            return {"axis": flatten_key(term.basis), "table": term.table[0], "kind": term.kind}
        case _:
            assert_never(term)


def _serialize_feature(feature: Feature) -> dict[str, Any]:
    document = {name: getattr(feature, name) for name in _FeatureModel.model_fields}
    scaling = None if feature.scaling is None else feature.scaling[0]
    return document | {"scaling": scaling, "terms": list(map(_serialize_term, feature.terms))}


def _parse_key(parts: tuple[str, ...]) -> AnyBasisKey:
    """Invert `flatten_key`."""
    match parts:
        case ("pair", *left_parts, kind, name) if not isinstance(left := _parse_key(tuple(left_parts)), GridKey):
            return PairKey(left, _parse_basis_key(kind, name))
        case ("grid", latitude, longitude):
            return GridKey(latitude, longitude)
        case (kind, name):
            return _parse_basis_key(kind, name)
        case _:
            raise ValueError(f"{parts} is not a valid axis key")


def _parse_basis_key(kind: str, name: str) -> BasisKey:
    if kind not in get_args(BasisKind):
        raise ValueError(f"{kind!r} is not a valid axis kind")
    return BasisKey(cast(BasisKind, kind), name)


def _deserialize_basis(model: _BasisModel, inputs: dict[str, Input]) -> Basis:
    key = _parse_key(model.key)
    name = key.inputs[0]
    match model.kind:
        case "levels":
            return LevelBasis(
                name, pa.array(model.values, pa.large_string() if inputs[name].type == "text" else pa.float64())
            )
        case "bins":
            return BinBasis(name, np.array(model.values, np.float64))
        case "knots":
            return KnotBasis(name, np.array(model.values, np.float64))
        case "words":
            return WordBasis(name, tuple(map(str, model.values)), model.folded)
        case "tokens":
            return TokenBasis(name, tuple(map(str, model.values)), model.separator, model.lengths)
        case "grid":
            return GridBasis(name, key.inputs[-1], model.low, model.high, model.steps, np.array(model.values, float))
        case "pair":
            if not isinstance(key, PairKey):
                raise ValueError(f"{model.key} is not a pair key")
            return PairBasis(key.left, key.right, model.width or 0, np.array(model.values, np.int64))
        case _:
            assert_never(model.kind)


def _deserialize_term(model: Number | ExpressionTerm | _IndicatorModel | _LookupModel) -> Term:
    match model:
        case Number() | ExpressionTerm():
            return model
        case _IndicatorModel():
            return Indicator(_parse_key(model.basis), model.bucket)
        case _LookupModel():
            return Lookup(_parse_key(model.basis), np.array([model.table]))
        case _:
            assert_never(model)


def _deserialize_feature(model: _FeatureModel) -> Feature:
    terms = tuple(map(_deserialize_term, model.terms))
    scaling = None if model.scaling is None else np.array([model.scaling])
    return Feature(
        model.name, model.columns, model.coder, terms, model.target, model.per_fit, scaling, bounds=model.bounds
    )


def _deserialize_profile(model: _ProfileModel, input_: Input) -> Profile:
    fields = derive_profile_fields(input_, dict(model))
    fields |= {"edges": np.array(model.edges), "shares": np.array(model.shares)}
    fields["interval_counts"] = np.array(model.interval_counts).reshape(-1, len(model.shares) + 1)
    return Profile(**fields)


def _build_plan[PlanType: PlanSpec](cls: type[PlanType], model: _PlanModel) -> PlanType:
    inputs = {input_.name: input_ for input_ in model.inputs}
    hashes = np.array([int(text, 16) for text in model.sketch.hashes], np.uint64)
    features = tuple(map(_deserialize_feature, model.features))
    used_inputs = {name for feature in features for name in feature.inputs}
    return cls(
        model.outcome,
        model.inputs,
        {_parse_key(basis.key): _deserialize_basis(basis, inputs) for basis in model.axes},
        features,
        model.keep,
        model.dtype,
        model.sparse,
        model.training_rows,
        tuple(_deserialize_profile(profile, inputs[profile.input]) for profile in model.profiles),
        Sketch(model.sketch.inputs, hashes, np.array(model.sketch.counts)),
        derive_roles(inputs, map(dict, model.profiles), used_inputs) if model.roles is None else model.roles,
    )
