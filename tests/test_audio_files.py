import os
import threading

import av
import numpy as np
import pytest
from conftest import SAMPLES, clip

from duologue import DuologueError, read_audio, write_audio
from duologue.audio.io import find_audio, probe, stream_audio, wav_writer


def tone(rate, seconds=1.0):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


def assert_tone(audio):
    assert audio.dtype == np.float32
    assert 24_000 <= len(audio) < 24_700  # AAC keeps its last block's padding
    assert np.abs(audio[2000:22_000] - tone(24_000)[2000:22_000]).mean() < 0.03


def encoded(stream, audio):
    channels = np.broadcast_to(audio, (stream.cctx.layout.nb_channels, audio.shape[-1]))
    frame = av.AudioFrame.from_ndarray(
        channels.astype(np.float32, "C"), "fltp", stream.cctx.layout.name
    )
    frame.sample_rate, frame.pts = stream.cctx.sample_rate, 0
    return stream.encode(frame) + stream.encode(None)


def save(path, codec, rate, layout, audio, **options):
    with av.open(f"file:{path}", "w", container_options=options) as container:
        container.mux(encoded(container.add_stream(codec, rate, layout=layout), audio))
    return path


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("a.wav", "pcm_s16le", 24_000, "mono"),
        ("10:30 é.WAV", "pcm_s24le", 192_000, "stereo"),
        ("a.wav", "pcm_f32le", 11_025, "5.1"),
        ("a.wav", "pcm_u8", 22_050, "mono"),
        ("a.wav", "pcm_mulaw", 8_000, "mono"),
        ("a.wav", "pcm_alaw", 8_000, "stereo"),
        ("a.wav", "pcm_f64le", 88_200, "mono"),
        ("a.wav", "pcm_s32le", 48_000, "7.1"),
        ("50% a%d?#.w64", "pcm_s16le", 16_000, "mono"),
        ("a.au", "pcm_mulaw", 8_000, "mono"),
        ("a.caf", "pcm_s16le", 44_100, "mono"),
        ("a.m4a", "alac", 44_100, "mono"),
        ("a.opus", "libopus", 16_000, "mono"),
        ("a.flac", "flac", 44_100, "stereo"),
        ("a.aiff", "pcm_s16be", 48_000, "stereo"),
        ("a.mp3", "libmp3lame", 44_100, "stereo"),
        ("a.m4a", "aac", 44_100, "mono"),
        ("a.webm", "libopus", 48_000, "mono"),
    ],
)
def test_any_rate_channels_and_encoding(tmp_path, name, codec, rate, layout):
    save(tmp_path / name, codec, rate, layout, tone(rate))
    assert_tone(read_audio(*find_audio(tmp_path)))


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
@pytest.mark.parametrize(
    ("name", "codec", "live"), [("a.wav", "pcm_s16le", True), ("a.m4a", "alac", False)]
)
def test_a_named_pipe(tmp_path, name, codec, live):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 240_000))  # more than a buffer holds
    path = save(tmp_path / name, codec, 24_000, "stereo", noise)
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[path.read_bytes()], daemon=True).start()
    np.testing.assert_equal(np.concatenate(list(stream_audio(pipe, live=live))), read_audio(path))


@pytest.mark.parametrize("audio", [np.zeros((2, 24_000)), np.zeros(100, np.int16)])
def test_audio_in_the_wrong_form_is_not_written(tmp_path, audio):
    with pytest.raises(DuologueError, match="must be"):
        write_audio(tmp_path / "a.wav", audio)
    assert not list(tmp_path.iterdir())


def film(path, codec, audio):
    """The picture is the first track."""
    with av.open(str(path), "w") as container:
        video = container.add_stream("mpeg4", 10, width=32, height=32)
        sound = container.add_stream(codec, 48_000, layout="mono") if codec else None
        picture = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), "rgb24")
        container.mux(video.encode(picture) + video.encode(None))
        if sound:
            container.mux(encoded(sound, audio))
    return path


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.MP4", "aac"), ("a.MOV", "aac"), ("a.mkv", "flac"), ("a.avi", "pcm_s16le")],
)
def test_videos(tmp_path, name, codec):
    film(tmp_path / name, codec, tone(48_000))
    assert_tone(read_audio(*find_audio(tmp_path)))
    with pytest.raises(DuologueError, match="has no audio track"):
        read_audio(film(tmp_path / name, None, None))


@pytest.mark.parametrize("name", ["a.amr", "a.3gp"])
def test_phone_recordings(tmp_path, example, name):
    speech = clip(example, 0, 2)  # the sample is this, at 12.2 kbit/s
    with av.open(SAMPLES / "question.amr") as source, av.open(tmp_path / name, "w") as copy:
        stream = copy.add_stream_from_template(source.streams[0], opaque=True)
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = stream
            copy.mux(packet)
    read = read_audio(*find_audio(tmp_path))
    assert len(read) == pytest.approx(len(speech), abs=1000)
    loudness = [np.abs(audio[:46_080]).reshape(24, -1).mean(1) for audio in (read, speech)]
    assert np.corrcoef(loudness)[0, 1] > 0.95


def test_webm_from_a_browser_has_no_length_or_index(tmp_path):
    path = save(tmp_path / "blob.webm", "libopus", 48_000, "stereo", tone(48_000), live="1")
    assert probe(path) == (2, None)
    assert_tone(read_audio(path.rename(tmp_path / "blob")))


def test_rf64(tmp_path):
    path = save(tmp_path / "a.wav", "pcm_s24le", 96_000, "stereo", tone(96_000), rf64="always")
    assert path.read_bytes().startswith(b"RF64")
    assert_tone(read_audio(path))
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(DuologueError, match="truncated"):
        read_audio(path)


@pytest.mark.parametrize("scale", [1, 1e-3])
@pytest.mark.parametrize(
    ("layout", "gains"),
    [("stereo", [1, 0]), ("stereo", [0.003, 1]), ("stereo", [1, -1]), ("5.1", [0, 0, 1, 0, 0, 0])],
)
def test_unused_and_inverted_channels_take_nothing_away(tmp_path, layout, gains, scale):
    channels = np.outer(gains, tone(24_000) * scale)
    audio = read_audio(save(tmp_path / "a.wav", "pcm_f32le", 24_000, layout, channels))
    np.testing.assert_allclose(audio / scale, tone(24_000), atol=1e-5)


@pytest.mark.parametrize(("peak", "heard"), [(0, 0), (3e-5, 3e-5), (1e-3, 0.03), (0.02, 0.02)])
def test_only_a_faint_recording_is_made_audible(tmp_path, peak, heard):
    path = save(tmp_path / "a.wav", "pcm_f32le", 24_000, "mono", tone(24_000) / 0.4 * peak)
    assert read_audio(path, audible=True).max() == pytest.approx(heard, rel=1e-3)
    assert read_audio(path).max() == pytest.approx(peak, rel=1e-3)


def test_a_second_speaker_who_comes_late_is_kept(tmp_path):
    sides = np.stack([tone(24_000, 5), tone(24_000, 5) / 8], 1)
    sides[96_000:, 0] = sides[:96_000, 1] = 0
    write_audio(tmp_path / "a.wav", sides)
    np.testing.assert_allclose(read_audio(tmp_path / "a.wav"), sides.mean(1), atol=1e-4)


def test_a_folder_s_links_are_followed_and_what_is_hidden_is_not(tmp_path):
    for name in ("in/é [1]/a.WAV", "in/.Trash/b.wav", "in/._a.wav", "elsewhere/c.wav"):
        write_audio(tmp_path / name, tone(100))
    (tmp_path / "in/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "in")
    assert find_audio(tmp_path / "in") == [
        tmp_path / "in/linked/c.wav",
        tmp_path / "in/é [1]/a.WAV",
    ]
