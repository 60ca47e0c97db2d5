"""The bundled `nano`, and the recipes and call scripts in scripts/nano."""

import importlib
import json
import re
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import silence
from dialogue import run, tones
from family import upstream_tokens
from moshi.models import loaders
from safetensors.torch import load_file, save_file

import duologue
from duologue.audio.io import read_channels
from duologue.checkpoints.kyutai import BUNDLED_NANO, KyutaiCheckpoint
from duologue.checkpoints.kyutai_config import model_config
from duologue.evaluate.scenes import digit_by_digit
from duologue.runtime.results import joined
from duologue.train.dialogue.shape import new_settings, with_streams
from duologue.train.recipe import load_recipe

FOLDER = Path(__file__).parent.parent / "scripts/nano"


@pytest.fixture(scope="module")
def call():
    """A question, and three digits that interrupt its answer."""
    voice = duologue.load_voice(voice="john")
    joke, digits = (voice.speak(text, seed=0).audio for text in ("Tell me a joke.", "four one six"))
    return np.concatenate([silence(0.5), joke, silence(1.2), digits, silence(3)])


def test_it_answers_yields_and_reads_back(call, tmp_path, monkeypatch, recognizer):
    monkeypatch.chdir(tmp_path)
    duologue.write_audio("in.wav", call)
    assert run("talk --model nano --input in.wav --output out.wav --seed 0") == 0
    text = " ".join(word["text"] for word in json.loads(Path("out.json").read_text())["words"])
    assert re.fullmatch("Why did the [a-z ]* - four, one, six.", text)
    heard = digit_by_digit(joined(recognizer.transcribe(read_channels("out.wav")[0])))
    assert re.fullmatch("why did the .*4 1 6", heard)


def test_it_holds_the_same_greedy_conversation_upstream(call, tmp_path, codec):
    assert run(f"export nano --output '{tmp_path}/plain' --float32") == 0
    codes = codec.encode(call).T
    with duologue.load_lm("nano", bits=32).session(temperature=0) as session:
        ours = [frame.tolist() for frame in map(session.step, codes)]
    files = {"moshi_weights": "model.safetensors", "config_path": "config.json"}
    files |= {"mimi_weights": "tokenizer-*", "tokenizer": "*.model"}
    paths = {key: next((tmp_path / "plain").glob(pattern)) for key, pattern in files.items()}
    theirs = loaders.CheckpointInfo.from_hf_repo("unused", **paths).get_moshi(dtype=torch.float32)
    assert upstream_tokens(theirs, codes) == ours
    words = [frame[0] for frame in ours if frame[0] > 3]
    assert KyutaiCheckpoint("nano").tokenizer.decode(words).endswith("four, one, six.")


def test_it_is_small_and_what_its_recipes_make():
    assert sum(path.stat().st_size for path in Path(BUNDLED_NANO).iterdir()) < 15e6
    recipe = load_recipe(str(FOLDER / "7.toml"))
    made, bundled = with_streams(new_settings(recipe.model), recipe), KyutaiCheckpoint("nano")
    assert len(bundled.config.streams) == 17
    assert model_config(made).temporal == bundled.config.temporal
    assert model_config(made).depth == bundled.config.depth
    assert made.lm_gen_config == bundled.settings.lm_gen_config


def test_calls_read_back_what_was_said_and_keep_to_their_split(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    calls, sources = map(importlib.import_module, ("calls", "sources"))
    duologue.write_audio(audio := tmp_path / "a.wav", tones(0.4))
    spans = (0, 10), (10, 20), (20, 30)
    people = [
        SimpleNamespace(split=split, runs=[sources.Run(audio, words, spans)])
        for split, words in (("train", ("four", "oh", "nine")), ("test", ("six",) * 3))
    ]
    corpus = SimpleNamespace(
        phrasings={"train": {intent: [f"ask {intent}"] for intent in [*calls.ANSWERS, "taxes"]}},
        everyday={intent: [f"do ask {intent}"] for intent in calls.ANSWERS},
        words=defaultdict(lambda: [sources.Said(audio, "word")]),
        sentences=[sources.Said(audio, "a sentence")],
        noises={"train": [audio]},
    )
    mix = calls.Mix(late_share=0.2, everyday_share=0.3, disguised_share=0.1)
    caller, asked, real = calls.Caller(corpus, "train", people, tmp_path, mix), "", set()
    messages = [message for seed in range(20) for message in caller.call(str(seed))]
    assert caller.call("0") == messages[: len(caller.call("0"))]
    for message in messages:
        if message["role"] == "user":
            asked += f" {message['content']}"
            real.update(message["content"].split() if "audio" in message else ())
            continue
        digits = [sources.DIGITS[w] for w in re.findall(r"\w+", asked) if w in sources.DIGITS]
        if digits:
            assert 2 <= len(digits) <= 5
            assert message["content"] == ", ".join(sources.NAMES[digit] for digit in digits) + "."
        elif intent := re.search(r"ask (\w+)", asked):
            assert message["content"] == calls.ANSWERS.get(intent[1], calls.ANSWERS["other"])[0]
        asked = ""
    assert real & sources.DIGITS.keys() == {"four", "oh", "nine"}
    assert {message.get("timing") for message in messages} == {None, "interruption", "backchannel"}
    for kind, (_, key) in calls.ANSWERS.items():
        assert [other for other, (text, _) in calls.ANSWERS.items() if key in text.lower()] == [
            kind
        ]


def test_a_disguise_changes_pitch_and_length_apart(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    voices, seconds = importlib.import_module("voices"), np.arange(12_000) / 24_000
    hum = sum(np.sin(2 * np.pi * 150 * n * seconds) / (4 * n) for n in range(1, 6))
    duologue.write_audio(path := tmp_path / "a.wav", hum.astype(np.float32))
    disguise = voices.Disguise(formants=1.1, pitch=1.4, melody=1, length=2)
    audio = duologue.read_audio(disguise.of(voices.Said(path, "four"), tmp_path).path)
    assert len(audio) == pytest.approx(24_000, rel=0.01)
    assert np.abs(np.fft.rfft(audio, 24_000)).argmax() == pytest.approx(210, abs=3)
    (tmp_path / "no").mkdir()
    duologue.write_audio(namesake := tmp_path / "no/a.wav", hum[:6_000].astype(np.float32))
    audio = duologue.read_audio(disguise.of(voices.Said(namesake, "no"), tmp_path).path)
    assert len(audio) == pytest.approx(12_000, rel=0.01)


def test_a_blend_has_a_quarter_of_the_earlier_weights(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    for name, values in (("tuned", [4.0, 0.0]), ("earlier", [0.0, 8.0])):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(name)
        save_file({"w": torch.tensor(values).bfloat16()}, tmp_path / name / "model.safetensors")
    importlib.import_module("blend").blend(*(tmp_path / n for n in ("tuned", "earlier", "out")))
    mixed = load_file(tmp_path / "out/model.safetensors")["w"]
    assert (mixed.tolist(), mixed.dtype) == ([3, 2], torch.bfloat16)
    assert (tmp_path / "out/config.json").read_text() == "tuned"


def test_our_own_phrasings_are_in_no_held_out_split(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    calls, sources = map(importlib.import_module, ("calls", "sources"))
    rows = {"train": [], "val": ["hey", "yo"], "test": ["hello."]}
    clinc = {split: [[text, "greeting"] for text in texts] for split, texts in rows.items()}
    (path := tmp_path / "clinc150.json").write_text(json.dumps(clinc))
    held_out, ours = sources._phrasings(path)
    assert ours.keys() == calls.ANSWERS.keys() - {"other"}
    assert "hey" in ours["greeting"]
    assert not {"hello", "hello!", "hello?"} & set(ours["greeting"])
    assert held_out["validation"] == {"greeting": ["yo"]}
    assert held_out["test"] == {"greeting": ["hello."]}
