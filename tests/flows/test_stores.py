"""Stores that are not a local Linux disk, and what runs leave in them."""

import errno
import os
from functools import partial

import fsspec
import numpy as np
import pandas as pd
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from helpers import make_mixed_table, write_partitions

import crossframe as cf
from crossframe import flows
from crossframe.flows import api
from crossframe.tasks.cache import Cache

pytestmark = pytest.mark.usefixtures("server")


class AliasedFileSystem(MemoryFileSystem):
    """Like Azure's and Google's, it has protocol aliases, and its own key for the modification time."""

    protocol = ("first", "alias")

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("://")[2])

    def find(self, *arguments, **options):
        entries = super().find(*arguments, **options)
        if not options.get("detail"):
            return entries
        return {name: info | {"created": None, "last_modified": info["created"]} for name, info in entries.items()}


def test_store_works_under_protocol_alias():
    for protocol in AliasedFileSystem.protocol:
        fsspec.register_implementation(protocol, AliasedFileSystem, clobber=True)
    version = flows.train(make_mixed_table(), "y", store="alias://bucket/store", options=cf.RunOptions(cache_gb=0))
    pd.testing.assert_frame_equal(version.cross_frame, cf.design(make_mixed_table(), "y").cross_frame)
    assert cf.Store("first://bucket/store").get("table").is_whole()
    assert AliasedFileSystem().find("/bucket/store/cache") == []


def test_store_works_without_hard_links(store, monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, "link", raise_unsupported)
    assert [flows.train(make_mixed_table(seed=seed), "y", store=store).number for seed in range(2)] == [1, 2]
    assert cf.Store(store).roll_back("table").number == 1


def test_frame_copy_survives_cache_trim_and_is_deleted_after_run(store, monkeypatch):
    def trim_first(*arguments):
        Cache(str(store)).trim(0)
        return train_flow(*arguments)

    train_flow = api.train_flow
    monkeypatch.setattr(api, "train_flow", trim_first)
    flows.train(make_mixed_table().assign(private="not-for-the-store"), "y", exclude="private", store=store)
    assert [file for file in store.rglob("*") if file.is_file() and b"not-for-the-store" in file.read_bytes()] == []


def compute_level_quantile(name, x, y, weights, q):
    return y.groupby(x).transform("quantile", q)


def test_partial_coders_do_not_share_a_cache_entry(store):
    for q in (0.1, 0.9):
        settings = {
            "variables": "shop",
            "custom_coders": {"q": cf.coder(version="1")(partial(compute_level_quantile, q=q))},
        }
        version = flows.train(make_mixed_table(), "y", store=store, **settings)
        pd.testing.assert_frame_equal(version.cross_frame, cf.design(make_mixed_table(), "y", **settings).cross_frame)


@pytest.mark.parametrize("groups", [5, 8])
def test_few_groups_fill_all_folds_in_partitions(groups, store, tmp_path):
    table = make_mixed_table().assign(region=np.arange(600) * groups // 600)
    parts = write_partitions(tmp_path / "parts", table)
    version = flows.train(parts, "y", split="grouped", split_by="region", seed=groups, store=store)
    folds = pd.Series(version.folds).groupby(table["region"])
    assert (folds.nunique().max(), folds.first().nunique()) == (1, 5)
