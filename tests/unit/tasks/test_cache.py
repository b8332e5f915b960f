import inspect
import pickle
from functools import partial

import numpy as np
import pytest

import crossframe as cf
from crossframe.coders.base import TrainingSetBatch
from crossframe.pipeline import steps
from crossframe.pipeline.fit import FitTask
from crossframe.tasks import cache
from crossframe.tasks.steps import STEP_TASKS


def test_code_digest_covers_subpackages(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "files", lambda package: tmp_path)
    (tmp_path / "coders").mkdir()
    digests = set()
    for source in ("A = 1", "A = 2"):
        (tmp_path / "coders" / "helper.py").write_text(source)
        digests.add(cache.compute_code_digest.__wrapped__())
    assert len(digests) == 2


def encode_quantile(name, x, y, weights, q=0.5):
    return y.groupby(x).transform("quantile", q)


def bind_by_closure(q):
    return lambda name, x, y, weights: encode_quantile(name, x, y, weights, q)


def bind_by_default(q):
    return lambda name, x, y, weights, q=q: encode_quantile(name, x, y, weights, q)


class QuantileCoder:
    def __init__(self, q):
        self.q = q

    def __call__(self, name, x, y, weights):
        return encode_quantile(name, x, y, weights, self.q)


@pytest.mark.parametrize(
    "make_coder",
    [
        lambda q: partial(encode_quantile, q=q),
        bind_by_closure,
        bind_by_default,
        QuantileCoder,
        lambda q: partial(QuantileCoder(q).__call__),
    ],
)
def test_coder_key_covers_bound_values(make_coder):
    low_key, high_key, repeated_key, array_key = (
        cache.compute_cache_key(cf.coder(version="1")(make_coder(q))) for q in (0.1, 0.9, 0.1, np.ones(3))
    )
    assert low_key == repeated_key != high_key
    assert (low_key is not None, array_key) == (True, None)


def test_nested_dicts_survive_round_trip(tmp_path):
    store_cache = cache.Cache(str(tmp_path), max_memory_bytes=0)
    batch = TrainingSetBatch(np.arange(3), np.arange(2))
    loaded = store_cache.load(store_cache.save(FitTask("coder", ({("a", 1): {2: (batch,)}},))))
    assert loaded.coder_input[0]["a", 1][2][0].training_set_indices.tolist() == [0, 1, 2]


def test_shared_context_is_per_cache_and_not_pickled(tmp_path):
    run_cache = cache.Cache(str(tmp_path))
    run_cache.shared_context._context = object()
    assert cache.Cache(str(tmp_path)).shared_context._context is None
    assert pickle.loads(pickle.dumps(run_cache)).shared_context._context is None


def test_every_step_has_task():
    functions = inspect.getmembers(steps, inspect.isfunction)
    assert set(STEP_TASKS) == {step for name, step in functions if step.__module__ == steps.__name__ and name[0] != "_"}
