import hashlib
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from cnnbench.data import DATASETS, download, load
from cnnbench.errors import Failure
from data.data_files import assert_holds, cifar_files, colour_noise, packed, write

PHOTOS = colour_noise()
FILE = "cifar-10-python.tar.gz"
ARCHIVE = packed(cifar_files(PHOTOS), "tar.gz")
load_cifar = partial(load, None, None, default="cifar10")


@dataclass
class Mirrors:
    """Two mirrors on loopback. The second is the slower to answer."""

    root: Path
    requests: list[str]

    def serve(self, mirror: str, content: bytes) -> None:
        write(self.root, {f"{mirror}/cifar10/{FILE}": content})


@pytest.fixture
def mirrors(tmp_path, monkeypatch):
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            time.sleep(0.03 if self.path.startswith("/second") else 0)
            super().do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("CNNBENCH_MIRRORS", f"{address}/first, {address}/second/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("CNNBENCH_OFFLINE")
        small = replace(DATASETS["cifar10"], md5_by_file={FILE: hashlib.md5(ARCHIVE).hexdigest()})
        monkeypatch.setitem(DATASETS, "cifar10", small)
        yield Mirrors(tmp_path, requests)
        server.shutdown()


def test_dead_mirror_is_passed_over_and_the_download_is_kept(mirrors, capsys):
    mirrors.serve("second", ARCHIVE)
    assert_holds(load_cifar(), PHOTOS)
    printed = capsys.readouterr()
    assert "Downloading" in printed.err and not printed.out
    mirrors.requests.clear()
    assert_holds(load_cifar(), PHOTOS)
    assert not mirrors.requests


def test_mirror_with_a_wrong_file_is_passed_over(mirrors):
    mirrors.serve("first", b"<html>Moved</html>")
    mirrors.serve("second", ARCHIVE)
    assert_holds(load_cifar(), PHOTOS)


@pytest.mark.parametrize("bad", [ARCHIVE[: len(ARCHIVE) // 2], b"<html>Sign in</html>"], ids=["half", "html"])
def test_bad_download_is_not_kept(mirrors, cache, bad):
    mirrors.serve("first", bad)
    with pytest.raises(Failure, match=r"first.*checksum.*second.*HTTP 404.*--data"):
        load_cifar()
    assert not list((cache / "cifar10").iterdir())
    mirrors.serve("first", ARCHIVE)
    assert_holds(load_cifar(), PHOTOS)


def test_overlong_download_is_cut_off(mirrors, monkeypatch):
    monkeypatch.setattr(download, "MAX_DOWNLOAD_BYTES", len(ARCHIVE) // 2)
    mirrors.serve("first", ARCHIVE)
    with pytest.raises(Failure, match="not the published file"):
        load_cifar()


@pytest.mark.parametrize("archive_too", [False, True])
def test_damaged_cache_is_rebuilt(mirrors, cache, archive_too):
    mirrors.serve("second", ARCHIVE)
    load_cifar()
    mirrors.requests.clear()
    for path in [cache / "cifar10.npz"] + [cache / "cifar10" / FILE] * archive_too:
        content = bytearray(path.read_bytes())
        content[5000] ^= 1
        path.write_bytes(content)
    assert_holds(load_cifar(), PHOTOS)
    assert bool(mirrors.requests) == archive_too


def test_two_runs_at_once_download_once(mirrors, capsys):
    mirrors.serve("second", ARCHIVE)
    with ThreadPoolExecutor() as pool:
        for run in [pool.submit(load_cifar) for _ in range(2)]:
            assert_holds(run.result(), PHOTOS)
    assert capsys.readouterr().err.count("Downloading") == 1


def test_offline_asks_no_mirror_but_reads_files_put_in_the_cache(mirrors, cache, monkeypatch):
    monkeypatch.setenv("CNNBENCH_OFFLINE", "1")
    mirrors.serve("first", ARCHIVE)
    with pytest.raises(Failure, match="CNNBENCH_OFFLINE"):
        load_cifar()
    write(cache / "cifar10", {FILE: ARCHIVE})
    assert_holds(load_cifar(), PHOTOS)
    assert not mirrors.requests


def test_silent_network_gives_the_sample_soon_and_without_pooch(mirrors, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pooch", None)
    monkeypatch.setattr(download, "ANSWER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as never_answers:
        monkeypatch.setenv("CNNBENCH_MIRRORS", f"http://127.0.0.1:{never_answers.getsockname()[1]}")
        assert load(None, None, default="mnist").name == "mnist-sample"
    assert "no answer in 0.1 s" in capsys.readouterr().err


def test_unusable_cache_folder_is_explained(mirrors, cache):
    write(cache.parent, {cache.name: b"a file in the folder's place"})
    with pytest.raises(Failure, match="XDG_CACHE_HOME"):
        load_cifar()
