import os
import threading

import av
import numpy as np
import pytest

from duologue import DuologueError, read_audio, write_audio
from duologue.audio.io import wav_writer


def tone(rate, seconds=1.0):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


def save(path, codec, rate, layout, audio):
    with av.open(f"file:{path}", "w") as container:
        stream = container.add_stream(codec, rate, layout=layout)
        channels = np.tile(audio.astype(np.float32), (av.AudioLayout(layout).nb_channels, 1))
        frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return path


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("a.wav", "pcm_s16le", 24_000, "mono"),
        ("10:30 é.WAV", "pcm_s24le", 192_000, "stereo"),
        ("a.wav", "pcm_f32le", 11_025, "5.1"),
        ("a.wav", "pcm_u8", 22_050, "mono"),
        ("a.wav", "pcm_mulaw", 8_000, "mono"),
        ("a.flac", "flac", 44_100, "stereo"),
        ("a.aiff", "pcm_s16be", 48_000, "stereo"),
        ("a.mp3", "libmp3lame", 44_100, "stereo"),
        ("a.m4a", "aac", 44_100, "mono"),
        ("a.webm", "libopus", 48_000, "mono"),
    ],
)
def test_any_rate_channels_and_encoding(tmp_path, name, codec, rate, layout):
    audio = read_audio(save(tmp_path / name, codec, rate, layout, tone(rate)))
    assert audio.dtype == np.float32
    assert 24_000 <= len(audio) < 24_700  # AAC keeps its last block's padding
    assert np.abs(audio[2000:22_000] - tone(24_000)[2000:22_000]).mean() < 0.03


@pytest.mark.parametrize("samples", [0, 1, 1919, 1921])
def test_short_files_round_trip(tmp_path, samples):
    audio = np.full(samples, 0.25, np.float32)
    write_audio(tmp_path / "a.wav", audio)
    assert np.array_equal(read_audio(tmp_path / "a.wav"), audio)


def test_nan_in_a_file_is_one_silent_sample(tmp_path):
    audio = tone(48_000)
    audio[100] = np.nan
    read = read_audio(save(tmp_path / "a.wav", "pcm_f32le", 48_000, "mono", audio))
    np.testing.assert_allclose(read[500:-500], tone(24_000)[500:-500], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.wav", "pcm_s16le"), ("a.flac", "flac"), ("a.m4a", "aac")],
)
@pytest.mark.parametrize("kept", [0.001, 0.5, 0.9])
def test_truncated_files_are_refused(tmp_path, name, codec, kept):
    path = save(tmp_path / name, codec, 44_100, "mono", tone(44_100, 5))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(DuologueError, match="truncated"):
        read_audio(path)


def test_a_truncated_stream_gives_its_beginning(tmp_path):
    path = save(tmp_path / "a.mp3", "libmp3lame", 44_100, "mono", tone(44_100, 4))
    whole = read_audio(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    np.testing.assert_allclose(read_audio(path)[:45_000], whole[:45_000], atol=1e-5)


@pytest.mark.parametrize("size", [b"\xff\xff\xff\xff", b"\x00\xf0\xff\x7f", b"\0\0\0\0"])
def test_a_wav_from_a_pipe_has_no_length_and_is_whole(tmp_path, size):
    path = tmp_path / "a.wav"
    write_audio(path, tone(24_000))
    data = path.read_bytes()
    path.write_bytes(data[:4] + size + data[8:40] + size + data[44:])
    assert len(read_audio(path)) == 24_000


def test_what_is_not_audio(tmp_path):
    (tmp_path / "notes.wav").write_text("Dear diary\n" * 100)
    (tmp_path / "empty.mp3").touch()
    for name, message in [
        ("notes.wav", "not audio"),
        ("empty.mp3", "not audio"),
        ("missing.wav", "No such file"),
        (".", "directory"),
    ]:
        with pytest.raises(DuologueError, match=message):
            read_audio(tmp_path / name)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "a.wav"
    write_audio(path, tone(24_000))

    def interrupted():
        with wav_writer(path) as append:
            append(tone(100))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert list(tmp_path.iterdir()) == [path]
    assert len(read_audio(path)) == 24_000


def test_joined_and_padded_mp3_files(tmp_path):
    path = save(tmp_path / "a.mp3", "libmp3lame", 44_100, "mono", tone(44_100))
    path.write_bytes(path.read_bytes() * 2 + bytes(2000))
    assert len(read_audio(path)) == pytest.approx(48_000, rel=0.06)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe(tmp_path):
    write_audio(tmp_path / "a.wav", tone(24_000))
    os.mkfifo(pipe := tmp_path / "pipe.wav")
    threading.Thread(target=pipe.write_bytes, args=[(tmp_path / "a.wav").read_bytes()]).start()
    assert len(read_audio(pipe)) == 24_000


@pytest.mark.parametrize("audio", [np.zeros((2, 24_000)), np.zeros(100, np.int16)])
def test_audio_in_the_wrong_form_is_not_written(tmp_path, audio):
    with pytest.raises(DuologueError, match="must be"):
        write_audio(tmp_path / "a.wav", audio)
    assert not list(tmp_path.iterdir())
