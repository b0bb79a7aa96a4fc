"""Downloads, from a server on the loopback address."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from fedspan.core.errors import DataError
from fedspan.data.datasets import catalogue, load_dataset
from tests.data.support import idx_bytes

FILES = {
    f"/{part}-{role}-ubyte": idx_bytes(np.ones(shape, np.uint8))
    for part in ("train", "t10k")
    for role, shape in (("images-idx3", (3, 2, 2)), ("labels-idx1", 3))
}


@pytest.fixture
def server(monkeypatch):
    """Serves `server.files` as the only data set in the catalogue, "tiny"."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            content = server.files.get(self.path, b"")
            self.send_response(200 if content else 404)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests = dict(FILES), []
        checksums = {
            f"http://127.0.0.1:{server.server_port}{name}": f"md5:{hashlib.md5(data).hexdigest()}"
            for name, data in FILES.items()
        }
        listing = catalogue.CatalogueEntry("idx", checksums, classes=("a", "b"))
        monkeypatch.setattr(catalogue, "CATALOGUE", {"tiny": listing})
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_set_is_downloaded_once_and_only_when_allowed(server, tmp_path, capsys):
    with pytest.raises(DataError, match="allow a download"):
        load_dataset("tiny", tmp_path)
    assert not server.requests
    for _ in range(2):
        dataset = load_dataset("tiny", tmp_path, download=True, progress=True)
    assert (len(dataset.test), dataset.classes) == (3, ("a", "b"))
    assert server.requests == list(FILES)
    printed = capsys.readouterr()
    assert "train-images-idx3-ubyte" in printed.err
    assert not printed.out


def test_another_set_in_the_same_folder_is_not_taken_for_this_one(server, tmp_path):
    (tmp_path / "other").mkdir()
    for name, content in FILES.items():
        (tmp_path / "other" / name[1:]).write_bytes(content)
    with pytest.raises(DataError, match="allow a download"):
        load_dataset("tiny", tmp_path)


@pytest.mark.parametrize(("served", "message"), [(b"x", "checksum"), (b"", "cannot download")])
def test_a_failed_download_keeps_nothing_and_can_be_repeated(server, tmp_path, served, message):
    server.files["/t10k-images-idx3-ubyte"] = served
    with pytest.raises(DataError, match=message):
        load_dataset("tiny", tmp_path, download=True)
    assert len(list((tmp_path / "tiny").iterdir())) == 2
    server.files = FILES
    assert len(load_dataset("tiny", tmp_path, download=True).test) == 3
    assert server.requests.count("/train-images-idx3-ubyte") == 1
