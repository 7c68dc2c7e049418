import hashlib
import io
import random
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from pipeline_lib.datasets import download as downloads
from pipeline_lib.datasets.download import download_dataset
from pipeline_lib.errors import InputError

CONTENT = random.Random(0).randbytes(300_000)


def create_archive(suffix, member):
    buffer = io.BytesIO()
    if suffix == "zip":
        with zipfile.ZipFile(buffer, "w") as zip_file:
            zip_file.writestr(member, CONTENT)
    else:
        with tarfile.open(fileobj=buffer, mode="w") as tar:
            info = tarfile.TarInfo(member)
            info.size = len(CONTENT)
            tar.addfile(info, io.BytesIO(CONTENT))
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    """Serves one archive, after simulating each of `server.faults`."""

    def do_GET(self):
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        self.server.range_starts.append(start)
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, int) or start >= len(self.server.data):
            return self.send_error(fault or 416)
        body = self.server.data[0 if fault == "no ranges" else start :]
        self.send_response(200 if fault == "no ranges" else 206)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: 2**16 + 10] if fault == "truncated" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def serve_archive(monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "RETRY_DELAYS", (0, 0))

    def configure_server(faults=(), suffix="tar", member="set/a.jpg"):
        server.data, server.faults, server.range_starts = create_archive(suffix, member), list(faults), []
        archives = {f"http://127.0.0.1:{server.server_port}/a.{suffix}": hashlib.md5(server.data).hexdigest()}
        monkeypatch.setattr(downloads, "DATASETS", {"set": {"root": "set", "archives": archives}})
        return server

    yield configure_server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("suffix", ["tar", "zip"])
@pytest.mark.parametrize(
    "faults", [[], ["truncated", 503, "truncated", "truncated"], ["truncated", "no ranges"]]
)
def test_download_retries_and_is_not_repeated(serve_archive, tmp_path, suffix, faults):
    server = serve_archive(faults, suffix)
    assert (download_dataset("set", tmp_path) / "a.jpg").read_bytes() == CONTENT
    assert bool(server.range_starts[-1]) == bool(faults)
    request_count = len(server.range_starts)
    download_dataset("set", tmp_path)
    assert len(server.range_starts) == request_count


def test_later_run_resumes_partial_download(serve_archive, tmp_path):
    server = serve_archive(["truncated", 503, 503])
    with pytest.raises(InputError, match="HTTP 503"):
        download_dataset("set", tmp_path)
    assert (download_dataset("set", tmp_path) / "a.jpg").read_bytes() == CONTENT
    assert server.range_starts[-1] >= 2**16


def test_checksum_mismatch_extracts_nothing_and_restarts(serve_archive, tmp_path):
    server = serve_archive()
    valid_data, server.data = server.data, server.data[:-1] + b"x"
    with pytest.raises(InputError, match="MD5"):
        download_dataset("set", tmp_path)
    assert not (tmp_path / "set").exists()
    server.data = valid_data
    assert (download_dataset("set", tmp_path) / "a.jpg").read_bytes() == CONTENT


def test_http_404_is_not_retried(serve_archive, tmp_path):
    server = serve_archive([404])
    with pytest.raises(InputError, match="HTTP 404"):
        download_dataset("set", tmp_path)
    assert len(server.range_starts) == 1
    with pytest.raises(InputError, match="choose from set"):
        download_dataset("other", tmp_path)


def test_extraction_stays_inside_directory(serve_archive, tmp_path):
    serve_archive(member="../out.jpg")
    with pytest.raises(InputError, match="cannot be extracted"):
        download_dataset("set", tmp_path / "data")
    serve_archive(member="../out.jpg", suffix="zip")
    download_dataset("set", tmp_path / "data")
    assert not (tmp_path / "out.jpg").exists()


@pytest.mark.parametrize(("name", "expected_request_count"), [("a.part", 1), ("a.tar", 0)])
def test_complete_download_of_interrupted_run_is_reused(
    serve_archive, tmp_path, name, expected_request_count
):
    server = serve_archive()
    (tmp_path / ".downloads").mkdir()
    (tmp_path / ".downloads" / name).write_bytes(server.data)
    assert (download_dataset("set", tmp_path) / "a.jpg").read_bytes() == CONTENT
    assert server.range_starts == [len(server.data)] * expected_request_count
