"""Multithreading and sparse aggregation affect only speed, not results."""

import threading
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import make_mixed_table
from threadpoolctl import threadpool_info, threadpool_limits

import crossframe as cf
from crossframe.coders.additive import joint_model
from crossframe.utils import arrays, parallel


def test_design_is_bit_identical_across_thread_counts():
    table, initial_thread_count = make_mixed_table(21_000), pa.cpu_count()
    try:
        results = []
        for thread_count in (1, 4):
            pa.set_cpu_count(thread_count)
            results.append(cf.design(table, "y"))
    finally:
        pa.set_cpu_count(initial_thread_count)
    assert results[0].cross_frame.equals(results[1].cross_frame)
    assert results[0].score_frame.equals(results[1].score_frame)


@pytest.mark.parametrize("kind", ["numeric", "binary", "multiclass"])
def test_large_table_code_paths_are_bit_identical(kind, monkeypatch):
    table = make_mixed_table(kind=kind)
    expected = cf.design(table, "y", weights="code")
    monkeypatch.setattr(parallel, "_MIN_PARALLEL_ROWS", 1)
    monkeypatch.setattr(joint_model, "_MIN_PARALLEL_OUTCOME_VALUES", 1)
    for threshold in ("_MIN_SPARSE_ROWS", "_MIN_SPARSE_VALUES", "_MIN_LINEAR_SCAN_ROWS"):
        monkeypatch.setattr(arrays, threshold, 1)
    result = cf.design(table, "y", weights="code")
    pd.testing.assert_frame_equal(result.cross_frame, expected.cross_frame, check_exact=True)
    pd.testing.assert_frame_equal(result.score_frame, expected.score_frame, check_exact=True)


def test_nested_map_parallel_preserves_order():
    def compute_products(factor):
        return parallel.map_parallel(partial(np.multiply, factor), range(9), cost=lambda item: item % 3)

    assert parallel.map_parallel(compute_products, range(9)) == np.outer(range(9), range(9)).tolist()


def test_calling_thread_runs_nested_tasks_of_worker(monkeypatch):
    monkeypatch.setattr(parallel.pa, "cpu_count", lambda: 2)
    started, barrier = threading.Event(), threading.Barrier(2, timeout=30)

    def run_nested_pair():
        started.set()
        return sorted(parallel.run_parallel_pair(barrier.wait, barrier.wait))

    assert parallel.run_parallel_pair(partial(started.wait, 30), run_nested_pair) == (True, [0, 1])


def test_exception_propagates_after_running_tasks_finish(monkeypatch):
    monkeypatch.setattr(parallel.pa, "cpu_count", lambda: 2)
    started, finished = threading.Event(), []

    def raise_error():
        assert started.wait(30)
        raise ValueError("failed")

    def finish_after_delay():
        started.set()
        finished.append(threading.Event().wait(0.05))

    with pytest.raises(ValueError, match="failed"):
        parallel.run_parallel_pair(raise_error, finish_after_delay)
    assert finished


def test_blas_thread_count_is_restored_after_out_of_order_exit():
    def get_blas_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        initial_counts = get_blas_thread_counts()
        first_limit, second_limit = parallel.limit_blas_threads(), parallel.limit_blas_threads()
        first_limit.__enter__()
        second_limit.__enter__()
        first_limit.__exit__(None, None, None)
        assert 1 in get_blas_thread_counts()
        second_limit.__exit__(None, None, None)
        assert get_blas_thread_counts() == initial_counts
