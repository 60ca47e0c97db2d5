import functools
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

import duologue
from duologue.files import cache_folder

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # it is read when Triton is first imported

EXAMPLE = Path(__file__).parent.parent / "examples" / "conversation.opus"
SAMPLES = Path(__file__).parent / "samples"
RATE = 24_000


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def clip(audio, start, end):
    return audio[round(start * RATE) : round(end * RATE)]


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("DUOLOGUE_DATA")):
        pytest.skip("DUOLOGUE_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def example():
    """ "Tell me about the moon", at 0.5 s; an interruption, at 7 s; thanks, at 15 s."""
    return duologue.read_audio(EXAMPLE)


@pytest.fixture(scope="session")
def codec():
    return duologue.load_codec()


@pytest.fixture(scope="session")
def voice():
    return duologue.load_voice()


@pytest.fixture(scope="session")
def recognizer():
    return duologue.load_recognizer("openai/whisper-base.en")


class ChatHandler(BaseHTTPRequestHandler):
    """The two OpenAI endpoints that `--llm URL` uses."""

    def respond(self, status, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def do_GET(self):
        self.respond(200 if self.path == "/v1/models" else 404, "application/json")
        self.wfile.write(json.dumps({"data": [{"id": m} for m in self.server.models]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({**body, "key": self.headers["Authorization"]})
        self.server.gate.wait(30)
        self.respond(self.server.status, "text/event-stream")
        reply = self.server.reply
        deltas = [{"role": "assistant"}, *({"content": c} for c in reply)]
        chunks = [{"choices": [{"delta": delta}]} for delta in deltas] + [{"choices": []}]
        events = [
            ": keep-alive",
            *(f"data: {json.dumps(c, ensure_ascii=False)}" for c in chunks),
            "data: [DONE]",
        ]
        self.wfile.write("".join(f"{event}\n\n" for event in events).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def chat_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), ChatHandler) as server:
        server.models, server.requests, server.status, server.reply = ["only"], [], 200, "Yes."
        server.gate = threading.Event()
        server.gate.set()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.gate.set()
        server.shutdown()


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """The folder of a tiny Moshi-family model, by its kind."""
    from family import make_checkpoint

    return functools.cache(lambda kind: make_checkpoint(tmp_path_factory.mktemp("model"), kind))


@pytest.fixture(scope="session")
def scratch_cache(tmp_path_factory):
    folder, kernels = tmp_path_factory.mktemp("cache"), cache_folder() / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    (folder / "kernels").symlink_to(kernels)  # or every subprocess would compile them again
    return folder


@pytest.fixture(autouse=True)
def packed_weights_of_scratch_models_do_not_pile_up(request, scratch_cache, monkeypatch):
    if {"family", "folder"} & set(request.fixturenames):
        monkeypatch.setenv("DUOLOGUE_CACHE", str(scratch_cache))


@pytest.fixture
def compact_models(voice, recognizer, chat_server, monkeypatch):
    from serving import LONG

    from duologue.runtime.chat_remote import RemoteModel
    from duologue.runtime.compact import Compact
    from duologue.serve.service import Models

    monkeypatch.setattr("duologue.serve.line._LATE_SECONDS", 600)  # tests run on busy machines
    chat_server.reply = LONG
    model = Compact(voice, recognizer, RemoteModel(chat_server.url), "Be brief.")
    return Models("compact", model, recognizer, voice)


@pytest.fixture
def server(compact_models):
    from serving import serving

    with serving(compact_models) as running:
        yield running


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A self-signed certificate for 127.0.0.1, and its key."""
    import shutil
    import subprocess

    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -days 2 "
        "-subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem", folder / "key.pem"
