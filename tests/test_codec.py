import subprocess
import sys

import numpy as np
import pytest

import duologue
from duologue import DuologueError
from duologue.audio.io import find_audio
from duologue.evaluate.bench_codec import agreement
from duologue.evaluate.peers import TransformersMimi


@pytest.fixture(scope="module")
def oracle():
    return TransformersMimi(codebooks=32)


def test_all_32_codebooks_equal_transformers_past_the_context(oracle, example):
    audio = example[: 160 * 1920] + np.random.default_rng(0).normal(0, 1e-3, 160 * 1920).astype("f")
    codec, reference = duologue.load_codec(codebooks=32, bits=32), oracle.encode(audio)
    codes = codec.encode(audio)
    assert np.array_equal(codes[:8], reference[:8])
    assert (codes == reference).mean() > 0.995  # the last levels have near ties
    for count in (1, 32):
        np.testing.assert_allclose(
            codec.decode(reference[:count]), oracle.decode(reference[:count]), atol=1e-4
        )


def test_default_precision_agrees_on_real_speech(oracle, codec, real_data):
    clips = [duologue.read_audio(path) for path in find_audio(real_data / "sentences")[::4]]
    audio = np.concatenate(clips)[: 375 * 1920]
    assert min(agreement(codec, audio, oracle.encode(audio)[:8]).values()) >= 99.5


def test_streams_and_batches_equal_whole_clips(codec, example):
    audio = example[10_000:90_000]
    codes, stream = codec.encode(audio), codec.stream()
    chunks = np.split(audio, [0, 1, 1920, 5000, 5001, 70_000])
    assert np.array_equal(np.concatenate([*map(stream.encode, chunks), stream.flush()], 1), codes)
    decoded = np.concatenate([stream.decode(part) for part in np.split(codes, [0, 1, 30], 1)])
    np.testing.assert_allclose(decoded, codec.decode(codes), atol=1e-4)
    batch = codec.encode_batch([audio[:3000], audio, audio[:0]])
    assert [row.shape for row in batch] == [(8, 2), (8, 42), (8, 0)]
    assert np.array_equal(batch[1], codes)
    np.testing.assert_allclose(codec.decode_batch(batch)[1], decoded, atol=1e-4)


@pytest.mark.parametrize(("samples", "frames"), [(0, 0), (1, 1), (1919, 1), (1920, 1), (1921, 2)])
def test_short_audio(codec, samples, frames):
    codes = codec.encode(np.full(samples, 0.1))
    assert codes.shape == (8, frames)
    assert codec.decode(codes).shape == (frames * 1920,)
    assert codec.stream().encode(np.zeros(samples)).shape == (8, samples // 1920)


@pytest.mark.parametrize(("bad", "stands_for"), [(np.nan, 0), (np.inf, 0), (1e30, 8)])
def test_a_bad_sample_does_not_poison_a_stream(codec, example, bad, stands_for):
    broken, clean = example[:48_000].copy(), example[:48_000].copy()
    broken[15_000], clean[15_000] = bad, stands_for
    codes = codec.stream().encode(broken)
    assert np.array_equal(codes, codec.encode(clean))
    assert len(set(codes[0, 10:])) > 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda codec: codec.encode(np.zeros((2, 100))), "must be mono"),
        (lambda codec: codec.encode(np.zeros(100, np.int16)), "Divide int16"),
        (lambda codec: codec.decode(np.zeros((9, 3), int)), "1 to 8 codebooks"),
        (lambda codec: codec.decode(np.full((8, 3), 2048)), "0 to 2047"),
        (lambda codec: duologue.load_codec(codebooks=33), "1 to 32"),
        (lambda codec: duologue.load_codec(bits=5), "32, 16, 8 or 4"),
        (lambda codec: duologue.load_codec(device="abacus"), "cannot use the device"),
        (lambda codec: duologue.load_codec("./no/such/folder"), "neither a folder nor"),
    ],
)
def test_mistakes_are_named(codec, call, message):
    with pytest.raises(DuologueError, match=message):
        call(codec)


def test_codec_and_listener_do_not_load_espeak():
    program = (
        "import sys, duologue; duologue.load_codec(); duologue.load_listener();"
        "print([name for name in sys.modules if 'espeak' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
