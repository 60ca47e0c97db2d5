"""What users have stored must open in every release. Never regenerate these samples."""

import json

import numpy as np
import pytest
import torch
from conftest import SAMPLES

import duologue
from duologue import DuologueError, stored
from duologue.checkpoints.llama import load_llama
from duologue.data.corpus import Windows, corpus_shards
from duologue.data.shards import read_shard, unpack_text
from duologue.data.transcripts import read_transcript
from duologue.evaluate.report import Report
from duologue.runtime.codes import decode_blocks, read_codes
from duologue.runtime.recording import Transcript
from duologue.runtime.results import Event, Word, joined


def test_codes(codec, recognizer):
    audio = np.concatenate(list(decode_blocks(codec, read_codes(SAMPLES / "v1.mimi"))))
    assert len(audio) == 32_001
    assert joined(recognizer.transcribe(audio)).lower().startswith("tell me about the moon")


def test_shard():
    records = [
        (unpack_text(r["text"]), r["codes"].tolist()) for r in read_shard(SAMPLES / "v1.shard")
    ]
    assert records == [("é", [[2] * 8] * 2), ("two", [[3] * 8] * 3)]


def test_checkpoint():
    model = duologue.load_listener(SAMPLES / "v1-listener", bits=32).model
    features, _ = model(torch.arange(3840.0).sin().view(1, 2, -1), model.init_state(1))
    assert model.head(features).flatten().tolist() == pytest.approx(
        [-0.676, 1.149, 0.304], abs=0.01
    )


def test_packed():
    model = load_llama(SAMPLES / "v1-packed", bits=4)
    logits = model.head(model(torch.tensor([[[1], [5], [2]]]))[0])[0, -1].tolist()
    assert logits == pytest.approx([-0.09, -0.44, 0.14, -0.39, -0.25, 1.14, -0.07, -2.1], abs=0.05)


def test_a_later_version_and_another_kind_are_named(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setitem(stored.VERSIONS, "codes", 99)
        stored.write(tmp_path / "a.mimi", "codes", {})
    with pytest.raises(DuologueError, match=r"format 99.*Upgrade"):
        read_codes(tmp_path / "a.mimi")
    with pytest.raises(DuologueError, match="not a Duologue codes file"):
        read_codes(SAMPLES / "v1.shard")


def test_other_bits_are_refused_for_a_packed_folder():
    with pytest.raises(DuologueError, match="holds 4-bit weights, not 8-bit"):
        load_llama(SAMPLES / "v1-packed", bits=8)


def test_dialogue_shards_a_tied_model_and_its_adapter():
    folder = SAMPLES / "v1-dialogue"
    (shard,), (text,) = (corpus_shards(folder, kind) for kind in ("recordings", "text"))
    record = Windows([shard], 99)[0].record
    assert (unpack_text(record["words"]), record["main"].tolist()) == ("hé ho", [True, False])
    assert record["codes"].shape == record["user"].shape == (10, 2)
    assert unpack_text(Windows([text], 99)[0].record["text"]) == "hé ho"
    for name, expected in (("run", [-0.195, -0.233, -0.1]), ("adapter", [-0.267, -0.308, -0.174])):
        model = duologue.load_lm(folder / name, bits=32).model
        logits = model.head(model(torch.tensor([[[5, 1, 2, 3, 4]]]))[0])[0, 0, :3]
        assert logits.tolist() == pytest.approx(expected, abs=0.002)


def test_an_adapter_of_the_bundled_nano():
    """It opens only on the weights that it was trained on, so a new model needs a new name."""
    model = duologue.load_lm(SAMPLES / "v1-nano-adapter", bits=32).model
    logits = model.head(model(torch.arange(5, 22)[None, None])[0])[0, 0, :3]
    assert logits.tolist() == pytest.approx([1.619, -5.088, -5.105], abs=0.005)


def test_transcript(tmp_path):
    sample = SAMPLES / "v1-transcript.json"
    assert read_transcript(sample, 2, True) == [("Hé?", 0.1, 0.4, False), ("Yes.", 0.9, 1.2, True)]
    words = [Word("Hé?", 0.1, 0.4, "user"), Word("Yes.", 0.9, 1.2, "model")]
    Transcript(words, [Event("turn_ended", 0.8)]).write(again := tmp_path / "a.json")
    assert json.loads(again.read_bytes()) == json.loads(sample.read_bytes())


def test_report(tmp_path):
    sample = json.loads((SAMPLES / "v1-report.json").read_bytes())
    Report(sample["name"], sample["rows"], sample["items"]).write(again := tmp_path / "a.json")
    written = json.loads(again.read_bytes())
    assert written.pop("machine").keys() == sample.pop("machine").keys()
    assert written == sample
