import numpy as np
import pytest
import soxr
import torch
import transformers
from conftest import clip, silence
from torch.testing import assert_close

import duologue
from duologue.checkpoints.whisper import load_whisper, whisper_folder
from duologue.runtime.results import joined
from duologue.runtime.word_times import token_starts


@torch.no_grad()
def test_whisper_equals_transformers(example):
    folder = whisper_folder("openai/whisper-tiny")
    audio = soxr.resample(example, 24_000, 16_000)
    features = transformers.WhisperFeatureExtractor()(
        audio, sampling_rate=16_000, return_tensors="pt"
    )
    tokens = torch.tensor([[50258, 50259, 50359, 50363, 5115, 385, 466]])
    oracle = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    expected = oracle(features.input_features, decoder_input_ids=tokens).logits
    model = load_whisper(folder, bits=32)
    encoded = model.encode(torch.from_numpy(np.pad(audio, (0, 480_000 - len(audio))))[None])
    x, _ = model.decode(tokens, model.decoder.init_state(1), model.decoder.remember(encoded))
    assert_close(model.head(x), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("gain", [1, 0.01])
def test_words_and_their_times(recognizer, example, quick, gain):
    words = recognizer.transcribe(clip(example, 0, 4) * gain, quick=quick)
    assert joined(words) == "Tell me about the moon."
    assert words[0].start == pytest.approx(0.55, abs=0.1)
    assert words[-1].end == pytest.approx(1.75, abs=0.15)


def test_long_audio_is_cut_between_words(recognizer, example):
    words = recognizer.transcribe(np.tile(example, 3))
    moons = [word.start for word in words if word.text.startswith("moon")]
    assert moons == pytest.approx([1.3, 18.3, 35.3], abs=0.2)
    assert joined(words).count("capital of France") == 3


@pytest.mark.parametrize(
    "audio",
    [silence(0), silence(0.0001), silence(3), np.random.default_rng(0).normal(0, 0.05, 72_000)],
)
def test_no_speech_no_words(recognizer, audio):
    assert recognizer.transcribe(audio) == []


def test_languages(example):
    assert "moon" in joined(duologue.load_recognizer("openai/whisper-tiny").transcribe(example))
    with pytest.raises(duologue.DuologueError, match="does not know the language"):
        duologue.load_recognizer("openai/whisper-base.en", language="fr")


def test_alignment_follows_the_attention():
    attention = np.repeat(np.eye(3), [4, 2, 5], 1)[None]
    assert token_starts(attention).tolist() == [0, 4, 6]
