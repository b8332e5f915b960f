"""A model's files: `model.json`, and each booster or estimator in its own format. See docs/plan-format.md."""

import json
from collections.abc import Callable
from typing import Any, assert_never

import numpy as np

from crossframe.errors import CrossframeError
from crossframe.io.checksums import compute_digest
from crossframe.prediction.ensemble import Ensemble, Part
from crossframe.prediction.predictors import EstimatorPredictor, LinearPredictor, Predictor, TreePredictor

MODEL_FILE_NAME = "model.json"
_FORMAT_VERSION = 1


def serialize_ensemble(ensemble: Ensemble) -> dict[str, bytes]:
    """Return the content of each file by its relative path."""
    files: dict[str, bytes] = {}

    def add_file(suffix: str, content: bytes) -> str:
        files[name := f"model/{len(files) + 1}{suffix}"] = content
        return name

    def to_document(predictor: Predictor) -> dict[str, Any]:
        match predictor:
            case LinearPredictor():
                return {"kind": "linear", **vars(predictor)}
            case TreePredictor():
                names = [add_file(".lightgbm.txt", text.encode()) for text in predictor.texts]
                return {
                    "kind": "lightgbm",
                    "files": names,
                    "intercepts": predictor.intercepts,
                    "scales": predictor.scales,
                }
            case EstimatorPredictor():
                return {"kind": "estimator", "files": [add_file(".skops", predictor.content.tobytes())]}
            case _:
                assert_never(predictor)

    document = {
        "format": "crossframe-model",
        "version": _FORMAT_VERSION,
        **vars(ensemble),
        "predictors": list(map(to_document, ensemble.predictors)),
        "parts": list(map(vars, ensemble.parts)),
    }
    document["digests"] = {name: compute_digest(content) for name, content in files.items()}
    return files | {MODEL_FILE_NAME: json.dumps(document, default=lambda array: array.tolist()).encode()}


def deserialize_ensemble(read_file: Callable[[str], bytes], name: str) -> Ensemble:
    """Load the files that `read_file` returns by relative path. `name` identifies the model in error messages."""

    def read_verified(file_name: str) -> bytes:
        if compute_digest(content := read_file(file_name)) != document["digests"][file_name]:
            raise ValueError(f"the checksum of {file_name} does not match")
        return content

    def build_linear(fields: dict[str, Any]) -> LinearPredictor:
        return LinearPredictor(
            *(np.array(fields[key], np.float64) for key in ("intercepts", "coefficients", "low", "high"))
        )

    def build_predictor(fields: dict[str, Any]) -> Predictor:
        if fields["kind"] == "linear":
            return build_linear(fields)
        contents = list(map(read_verified, fields["files"]))
        if fields["kind"] == "estimator":
            return EstimatorPredictor(np.frombuffer(contents[0], np.uint8), columns, len(document["baseline"]))
        texts = tuple(content.decode() for content in contents)
        return TreePredictor(texts, np.array(fields["intercepts"]), np.array(fields["scales"]))

    try:
        document = json.loads(read_file(MODEL_FILE_NAME))
        if document["version"] > _FORMAT_VERSION:
            raise CrossframeError(f"The model {name} is in a newer format. Upgrade crossframe.")
        columns = tuple(document["columns"])
        return Ensemble(
            document["kind"],
            columns,
            tuple(map(build_predictor, document["predictors"])),
            tuple(
                Part(part["name"], part["weight"], tuple(part["indices"]), tuple(part["fold_indices"]))
                for part in document["parts"]
            ),
            np.array(document["validation_fold"]),
            np.array(document["baseline"]),
            document["summary"],
        )
    except CrossframeError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise CrossframeError(
            f"The model {name} is missing or damaged ({error}). Restore it, or train again."
        ) from None
