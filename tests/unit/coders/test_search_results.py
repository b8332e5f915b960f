"""The joint model is fitted once per training set, and a context holds no reference cycle."""

import gc
import weakref

import pytest
from helpers import make_mixed_table

import crossframe as cf
from crossframe.coders.additive import joint_model
from crossframe.training import coder_context
from crossframe.training.context import FitContext


def test_adjusted_coder_fits_model_once_per_training_set(monkeypatch):
    fitted_masks, extract_fit = [], joint_model._extract_fit

    def record_fit(context, mask, *args):
        fitted_masks.append(tuple(mask))
        return extract_fit(context, mask, *args)

    monkeypatch.setattr(joint_model, "_extract_fit", record_fit)
    cf.design(make_mixed_table(), "y", coders=["joint", "adjusted"])
    assert len(fitted_masks) == len(set(fitted_masks)) > 1


@pytest.mark.parametrize("sample_rows", [100, 10_000])
def test_context_is_freed_without_garbage_collection(sample_rows, monkeypatch):
    references, initialize = [], FitContext.__init__

    def record_context(context, *args):
        initialize(context, *args)
        references.extend([weakref.ref(context), weakref.ref(context.index)])

    monkeypatch.setattr(FitContext, "__init__", record_context)
    monkeypatch.setattr(coder_context, "_SEARCH_SAMPLE_ROWS", sample_rows)
    monkeypatch.setattr(coder_context, "_MIN_SEARCH_SAMPLE_ROWS", sample_rows)
    gc.disable()
    try:
        cf.design(make_mixed_table(), "y")
        assert references
        assert all(reference() is None for reference in references)
    finally:
        gc.enable()
