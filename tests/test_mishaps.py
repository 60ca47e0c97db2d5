"""Full disks, damaged or read-only caches, and downloads that are cut short."""

import hashlib
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import safetensors.torch
import torch
import toy
from conftest import SAMPLES
from huggingface_hub import constants, file_download
from torch.testing import assert_close

import duologue
from duologue import DuologueError, write_audio
from duologue.checkpoints import loading
from duologue.checkpoints.hub import TensorFiles, model_folder
from duologue.files import replacing_folder
from duologue.kernels import target

DAMAGES = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
}


@contextmanager
def full_disk(room_bytes=1000):
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room_bytes, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def unwritable(tmp_path):
    """Permissions would not stop a test that runs as root."""
    (tmp_path / "file").touch()
    return tmp_path / "file/folder"


def test_a_full_disk_is_named_and_the_old_output_stays(tmp_path):
    write_audio(path := tmp_path / "a.wav", np.zeros(10))
    with full_disk(), pytest.raises(DuologueError, match=r"write .*a\.wav: File too large"):
        write_audio(path, np.zeros(24_000))
    with (
        full_disk(),
        pytest.raises(DuologueError, match=r"write .*model: .*File too large"),
        replacing_folder(tmp_path / "model") as scratch,
    ):
        safetensors.torch.save_file({"a": torch.zeros(1000)}, scratch / "weights")
    assert list(tmp_path.iterdir()) == [path]
    assert len(duologue.read_audio(path)) == 10


def test_a_run_outlasts_a_full_disk(tmp_path):
    toy.run(tmp_path / "full", steps=2)
    with full_disk(30_000), pytest.raises(DuologueError, match=r"write .*state-4: .*too large"):
        toy.run(tmp_path / "full")
    assert_close(toy.run(tmp_path / "full"), toy.run(tmp_path / "whole"), rtol=0, atol=0)


def decoded():
    return duologue.load_codec(SAMPLES / "v1-codec").decode(np.arange(16).reshape(8, 2))


@pytest.fixture
def expected(tmp_path, monkeypatch):
    audio = decoded()
    monkeypatch.setenv("DUOLOGUE_CACHE", str(tmp_path))
    return audio


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_packed_weights_are_made_again(tmp_path, expected, monkeypatch, damage):
    decoded()
    (path,) = files(tmp_path)
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    np.testing.assert_equal(decoded(), expected)
    monkeypatch.setattr(loading, "convert", None)  # it is not needed again
    np.testing.assert_equal(decoded(), expected)


def test_weights_load_without_a_cache(tmp_path, expected, unwritable, monkeypatch):
    with full_disk():
        np.testing.assert_equal(decoded(), expected)
    monkeypatch.setenv("DUOLOGUE_CACHE", str(unwritable))
    np.testing.assert_equal(decoded(), expected)
    assert files(tmp_path) == [unwritable.parent]


def test_weights_that_were_not_loaded_for_a_month_make_room(tmp_path, expected):
    decoded()
    (used,) = files(tmp_path)
    (unused := used.with_name("other-model.safetensors")).touch()
    for path in (used, unused):
        os.utime(path, (0, 0))
    decoded()
    duologue.load_codec(SAMPLES / "v1-codec", bits=32)
    assert (used.exists(), unused.exists()) == (True, False)


def test_two_first_loads_at_once_leave_one_file(tmp_path, expected, monkeypatch):
    (tmp_path / "weights").mkdir()
    (abandoned := tmp_path / "weights/.killed.part").touch()
    os.utime(abandoned, (0, 0))
    both, save = threading.Barrier(2, timeout=60), safetensors.torch.save_file
    monkeypatch.setattr(safetensors.torch, "save_file", lambda *a: (save(*a), both.wait()))
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_equal(list(pool.map(lambda _: decoded(), "ab")), [expected] * 2)
    assert [path.suffix for path in files(tmp_path)] == [".safetensors"]


def test_a_file_that_vanishes_from_the_cache_does_not_keep_weights_out(tmp_path, expected):
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/.gone.part").symlink_to("nowhere")
    np.testing.assert_equal(decoded(), expected)
    assert len(list(tmp_path.glob("weights/*.safetensors"))) == 1


def double(x):
    return 2 * x


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_kernels_are_compiled_again(tmp_path, monkeypatch, damage, suffix):
    monkeypatch.setattr(target, "_FOLDER", tmp_path)
    target.entry(double)(1)
    (path,) = tmp_path.rglob(f"*{suffix}")
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    for hits in (0, 1):
        kernel = target.entry(double)
        assert (kernel(4), kernel.stats.cache_hits.total()) == (8, hits)


def test_kernels_run_without_a_cache(tmp_path, unwritable, monkeypatch):
    monkeypatch.setattr(target, "_FOLDER", tmp_path)
    with full_disk():
        assert target.entry(double)(4) == 8
    monkeypatch.setattr(target, "_FOLDER", unwritable)
    monkeypatch.setattr(target.numba.config, "CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    assert target.entry(double)(4) == 8


COMMIT = "a" * 40
MODEL = {
    "config.json": b"{}",
    "template.txt": b"optional",
    "model.safetensors": safetensors.torch.save({"a": torch.arange(1000.0)}),
}


class Hub(BaseHTTPRequestHandler):
    """One model. It hangs up half way through the files in `server.cut`."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        name = self.path.rpartition("/")[2]
        if "/resolve/" in self.path:
            body = MODEL[name]
        elif "/tree/" in self.path:
            rows = [{"type": "file", "path": n, "size": len(MODEL[n]), "oid": n} for n in MODEL]
            body = json.dumps(rows).encode()
        else:
            siblings = [{"rfilename": name} for name in MODEL]
            body = json.dumps({"id": "owner/model", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return DAMAGES["cut"](body) if name in self.server.cut else body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.cut = [], []
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(file_download.time, "sleep", lambda seconds: None)  # between retries
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetched():
    folder = model_folder("owner/model", optional=["template.txt"])
    TensorFiles(folder)
    return {path.name: path.read_bytes() for path in files(folder)}


@pytest.mark.parametrize("name", MODEL)
def test_a_cut_download_is_completed_and_then_needs_no_network(hub, name):
    hub.cut = [name]
    with pytest.raises(DuologueError, match="Cannot download owner/model"):
        fetched()
    hub.cut = []
    assert fetched() == MODEL
    hub.requests.clear()
    assert (fetched(), hub.requests) == (MODEL, [])


def test_two_first_downloads_at_once(hub, capsys):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: fetched(), "ab")) == [MODEL] * 2
    assert not capsys.readouterr().err  # progress is only for a terminal


def test_a_download_without_room(hub, unwritable, monkeypatch):
    with full_disk(), pytest.raises(DuologueError, match=r"hub: File too large\. Set HF_HUB_CACHE"):
        fetched()
    assert fetched() == MODEL
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(unwritable))
    with pytest.raises(DuologueError, match=r"Cannot keep owner/model in .*folder"):
        fetched()


def test_the_remedy_for_a_damaged_download_works(hub):
    os.truncate(model_folder("owner/model", optional=["template.txt"]) / "model.safetensors", 100)
    with pytest.raises(DuologueError, match="truncated or damaged") as raised:
        fetched()
    os.remove(str(raised.value).split("Delete ")[1].rsplit(", and")[0])
    assert fetched() == MODEL
