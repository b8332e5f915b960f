"""Paths on file systems and storage services other than a local Linux disk."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import PureWindowsPath

import fsspec
import pytest
from botocore.exceptions import EndpointConnectionError
from fsspec.implementations.memory import MemoryFileSystem

import crossframe as cf
from crossframe.io import paths
from crossframe.io.overwrites import check_no_overwrite


def test_create_file_is_exclusive_without_hard_links(tmp_path, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    def try_create(number):
        try:
            paths.create_file(str(tmp_path / "state.json"), b"%d" % number)
        except FileExistsError:
            return []
        return [number]

    monkeypatch.setattr(os, "link", raise_permission_error)
    with ThreadPoolExecutor(8) as pool:
        winners = [number for result in pool.map(try_create, range(8)) for number in result]
    assert winners == [int((tmp_path / "state.json").read_bytes())]


@pytest.mark.parametrize("key", ["mtime", "LastModified", "last_modified"])
def test_get_modified_time_accepts_backend_keys(key):
    assert paths.get_modified_time({key: datetime(1970, 1, 2, tzinfo=UTC)}) == 86_400


def test_connection_error_becomes_os_error():
    class UnreachableFileSystem(MemoryFileSystem):
        protocol = "unreachable"

        def cat_file(self, path):
            raise EndpointConnectionError(endpoint_url=path)

    fsspec.register_implementation("unreachable", UnreachableFileSystem, clobber=True)
    paths.write_bytes(path := "unreachable://bucket/file", b"x")
    with pytest.raises(OSError, match="Could not connect"):
        paths.read_bytes(path)
    with pytest.raises(OSError, match="Could not connect"), paths.get_filesystem(path).open(path, "rb"):
        raise EndpointConnectionError(endpoint_url=path)


def test_overwrite_check_handles_windows_paths(monkeypatch):
    class FakeWindowsPath(PureWindowsPath):
        resolve = expanduser = lambda self: self

    monkeypatch.setattr(paths, "Path", FakeWindowsPath)
    data, out = (paths.to_absolute(name, FakeWindowsPath(r"C:\work")) for name in ("sales", r"sales\out.csv"))
    assert paths.get_file_name(out) == "out.csv"
    with pytest.raises(cf.CrossframeError, match="would overwrite or join"):
        check_no_overwrite(out, [data])


@pytest.mark.parametrize("prefix", ["memory://lake-01", "memory://${BUCKET}"])
def test_find_files_returns_relative_paths(prefix, tmp_path, monkeypatch):
    monkeypatch.setenv("BUCKET", "lake-01")
    paths.write_bytes(f"memory://lake-01/{tmp_path.name}/day=1/part.csv", b"x")
    assert list(paths.find_files(f"{prefix}/{tmp_path.name}")) == ["day=1/part.csv"]
