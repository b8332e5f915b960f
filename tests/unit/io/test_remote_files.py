"""HTTP, proxy, SFTP and S3 behaviour, against servers on loopback."""

import asyncio
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from threading import Thread

import asyncssh
import fsspec
import numpy as np
import pandas as pd
import pytest
from helpers import find_free_port, start_http_server

import crossframe as cf
from crossframe.io import paths

TABLE = pd.DataFrame({"shop": ["a", "b"] * 50, "size": np.arange(100) + 0.5})


class QuietHandler(BaseHTTPRequestHandler):
    def send_content(self, status, content=b"", has_length=True):
        self.send_response(status)
        self.send_header("Connection", "close")
        if has_length:
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content if self.command != "HEAD" else b"")

    def log_message(self, *arguments):
        pass


def start_file_server(content, has_length=True, requested_paths=None):
    """Answer every GET with the whole of `content`, whatever its Range header."""

    class Handler(QuietHandler):
        def do_GET(self):
            (requested_paths if requested_paths is not None else []).append(self.path)
            self.send_content(200, content, has_length)

        def handle(self):
            try:
                super().handle()
            except ConnectionError:  # The client may want only the headers.
                return

    return start_http_server(Handler)


def test_http_proxy_is_used(monkeypatch):
    url, requested_paths = f"http://127.0.0.1:{find_free_port()}/t.csv", []
    with start_file_server(TABLE.to_csv(index=False).encode(), requested_paths=requested_paths) as address:
        for name in ("no_proxy", "NO_PROXY", "http_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HTTP_PROXY", f"http://{address}")
        pd.testing.assert_frame_equal(cf.read_table(url), TABLE)
    assert set(requested_paths) == {url}


def test_large_csv_is_read_without_ranges():
    header, rows = TABLE.to_csv(index=False).split("\n", 1)
    copy_count = 23_000_000 // len(rows)
    with start_file_server(f"{header}\n{rows * copy_count}".encode()) as address:
        assert cf.read_table(f"http://{address}/t.csv").shape == (100 * copy_count, 2)


def test_parquet_is_read_without_content_length():
    with start_file_server(TABLE.to_parquet(), has_length=False) as address:
        pd.testing.assert_frame_equal(cf.read_table(f"http://{address}/t.parquet"), TABLE)


@contextmanager
def start_sftp_server(root):
    class Server(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return (username, password) == ("reader", "test-password")

    async def start_listening():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Server,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(root)),
        )

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(start_listening())
    Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield f"127.0.0.1:{server.get_port()}"
    finally:
        loop.call_soon_threadsafe(server.close)
        loop.call_soon_threadsafe(loop.stop)


def test_sftp_files_are_read(tmp_path, monkeypatch):
    pytest.importorskip("fsspec", minversion="2027.1", reason="the sftp extra needs a later fsspec")
    monkeypatch.setenv("HOME", str(tmp_path))  # paramiko would offer the user's keys.
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    TABLE.to_csv(tmp_path / "t.csv", index=False)
    TABLE.to_parquet(tmp_path / "t.parquet")
    with start_sftp_server(tmp_path) as address:
        for name in ("t.csv", "t.parquet"):
            pd.testing.assert_frame_equal(cf.read_table(f"sftp://reader:test-password@{address}/{name}"), TABLE)
        with pytest.raises(cf.CrossframeError, match="Authentication failed") as error:
            cf.read_table(f"sftp://reader:wrong-password@{address}/t.csv")
    assert "wrong-password" not in str(error.value)


@pytest.fixture
def start_s3_mock(monkeypatch):
    """Return a function that starts a store of one object, which rejects its first writes with `errors`."""
    pytest.importorskip("s3fs")

    @contextmanager
    def start_mock(errors, objects):
        class Handler(QuietHandler):
            protocol_version = "HTTP/1.1"  # botocore waits for "100 Continue".

            def do_PUT(self):
                content = self.rfile.read(int(self.headers["Content-Length"]))
                if not errors:
                    objects.append(content)
                    return self.send_content(200)
                status, code = errors.pop(0)
                return self.send_content(status, f"<Error><Code>{code}</Code><Message>no</Message></Error>".encode())

            def do_GET(self):
                if "list-type" in self.path:
                    return self.send_content(200, b"<ListBucketResult></ListBucketResult>")
                return self.send_content(200, objects[0]) if objects else self.send_content(404)

            def do_HEAD(self):
                self.do_GET() if "state" in self.path else self.send_content(200)

        with start_http_server(Handler) as address:
            # Explicit keys and address, so that the client looks nowhere else for either.
            options = {"key": "test", "secret": "test", "endpoint_url": f"http://{address}"}
            monkeypatch.setitem(fsspec.config.conf, "s3", options | {"client_kwargs": {"region_name": "eu-west-1"}})
            yield

    return start_mock


def test_conditional_write_is_retried_after_conflict(start_s3_mock):
    errors, objects = [(409, "ConditionalRequestConflict")] * 2, []
    with start_s3_mock(errors, objects):
        paths.create_file("s3://bucket/state.json", b"ours")
    assert (errors, objects) == ([], [b"ours"])


@pytest.mark.parametrize("error", [(412, "PreconditionFailed"), (409, "ConditionalRequestConflict")])
def test_failed_condition_is_a_lost_race(error, start_s3_mock):
    with start_s3_mock([error], [b"theirs"]), pytest.raises(FileExistsError):
        paths.create_file("s3://bucket/state.json", b"ours")
