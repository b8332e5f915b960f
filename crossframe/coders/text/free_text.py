"""The text coder: ridge regression on a text's words, word bigrams and character n-grams, plus length features."""

from functools import partial

import numpy as np

from crossframe.coders.base import Coder, TrainingSetBatch, get_source_columns
from crossframe.coders.text.sparse_effects import RidgePrior, fit_ridge_features
from crossframe.plan.bases import BasisKey, TokenBasis
from crossframe.plan.expressions import TextLength
from crossframe.plan.features import ExpressionTerm, Feature
from crossframe.training.coder_context import CoderContext
from crossframe.utils.arrays import Bools, Floats

_NGRAM_SCALE = 0.5  # Keeps a word's several character n-grams from outweighing the word itself.
# Effects of tokens unique to one text are confounded with the residual, so the marginal likelihood undersmooths.
_MIN_SMOOTHING = 2.0


def _list_token_bases(context: CoderContext) -> list[BasisKey]:
    return [BasisKey("tokens", name) for name in context.text_detector.free_text_inputs]


def _compute_prior_scales(is_word: Bools, column_sums: Floats, n_rows: int) -> Floats:
    """Return smoothed inverse document frequencies, normalized so that a typical text has a norm of about 1."""
    # The design matrix entries of a text with m tokens are about 1 / √m.
    document_counts = np.minimum(column_sums * column_sums.sum() / n_rows, n_rows)
    scales: Floats = (1 + np.log((1 + n_rows) / (1 + document_counts))) * np.where(is_word, 1, _NGRAM_SCALE)
    return scales / float(np.sqrt(np.average(scales**2, weights=column_sums + 1e-300)))


def _fit_text(context: CoderContext, key: BasisKey, batch: TrainingSetBatch) -> list[Feature]:
    basis = context.get_basis(key)
    columns = get_source_columns(context, key)
    assert isinstance(basis, TokenBasis)
    length_expressions = {"length": TextLength(key.input, "characters")}
    if not context.screen.prunes_weak_features:  # The word count is nearly collinear with the length.
        length_expressions["words"] = TextLength(key.input, "words")
    length_features = [
        Feature(f"{key.input}_{suffix}", columns, "text", (ExpressionTerm(expression, 0.0),))
        for suffix, expression in length_expressions.items()
    ]
    if not basis.size:
        return length_features
    is_word = np.array([token[0] == token[-1] == " " for token in basis.tokens])
    prior = RidgePrior(partial(_compute_prior_scales, is_word), _MIN_SMOOTHING)
    return fit_ridge_features("text", context, key, batch, f"{key.input}_text", prior) + length_features


TEXT = Coder("text", _list_token_bases, _fit_text, signed=True, needs_rows=True, setting_names=("text",))
