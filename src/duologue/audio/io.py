"""Reading any audio file through FFmpeg (PyAV), and writing WAV."""

import logging
import os
import shutil
import sys
import tempfile
import wave
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import av
import numpy as np
import soxr
from numpy.typing import ArrayLike

from duologue.audio import SAMPLE_RATE_HZ
from duologue.audio.samples import as_samples, finite, to_int16
from duologue.errors import DuologueError
from duologue.files import StrPath, replacing

AUDIO_SUFFIXES = frozenset(
    ".3g2 .3ga .3gp .3gpp .aac .ac3 .aif .aifc .aiff .amr .au .avi .awb .bwf .caf .flac .flv .gsm "  # noqa: SIM905
    ".m4a .m4b .m4v .mka .mkv .mov .mp2 .mp3 .mp4 .mpeg .mpg .mts .oga .ogg .ogv .opus .rf64 .sph "
    ".spx .w64 .wav .weba .webm .wma .wmv .wv".split()
)
STANDARD_INPUT = "-"
_UNUSED_CHANNEL = 10 ** (-30 / 20)  # a peak below this share of the loudest channel's
_FAINT_PEAKS = 1e-4, 0.01  # below: a 16-bit file's dither; above: what the listener hears well
_INVERTED = -0.9  # a correlation
_MOST_CHANNELS = 16
_WAV_MAX_BYTES = 2**32 - 64
# Formats whose header states the length, and the seconds by which a whole file may fall short of
# it. The others, such as MP3 and Ogg, are streams: any beginning of one is a valid file.
_LENGTH_TOLERANCE = {"wav": 0.01, "flac": 0.01, "aiff": 0.01, "mov,mp4,m4a,3gp,3g2,mj2": 0.25}
_logger = logging.getLogger(__name__)


def _visible_files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Unlike `rglob`, it follows links to folders, and stays out of hidden ones such as .Trash."""
    if (real := folder.resolve()) not in above:
        for path in folder.glob("[!.]*"):
            if path.is_dir():
                yield from _visible_files(path, above | {real})
            elif path.is_file():
                yield path


def find_audio(path: Path) -> list[Path]:
    """A file itself, or the audio below a folder. Hidden files, like macOS's `._`, are left out."""
    if not path.exists() and str(path) != STANDARD_INPUT:
        raise DuologueError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    if files := sorted(f for f in _visible_files(path) if f.suffix.lower() in AUDIO_SUFFIXES):
        return files
    raise DuologueError(f"{path} holds no audio files.")


@contextmanager
def _reading(name: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DuologueError(f"Cannot read {name}: {error.strerror}.") from error
    except av.FFmpegError as error:
        raise DuologueError(f"{name} is not audio, or is damaged or truncated.") from error


@contextmanager
def _opened(path: StrPath, name: StrPath) -> Iterator[av.container.InputContainer]:
    # The prefix keeps a name such as "10:30.wav" from being read as a protocol.
    url = "pipe:0" if str(path) == STANDARD_INPUT else f"file:{path}"
    with _reading(name), av.open(url) as container:
        if not container.streams.audio:
            raise DuologueError(f"{name} has no audio track.")
        if container.streams.audio[0].codec_context is None:
            raise DuologueError(f"{name} has audio in an encoding that FFmpeg cannot decode.")
        yield container


def _is_pipe(path: StrPath) -> bool:
    return str(path) == STANDARD_INPUT or (os.path.exists(path) and not os.path.isfile(path))


@contextmanager
def _seekable(path: StrPath) -> Iterator[StrPath]:
    """A file itself, or a copy of what a pipe brings. An M4A has its index at the end."""
    if not _is_pipe(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, Path(path).name)
        source = sys.stdin.fileno() if str(path) == STANDARD_INPUT else path
        with (
            _reading(path),
            open(source, "rb", closefd=source is path) as pipe,
            open(copy, "wb") as file,
        ):
            shutil.copyfileobj(pipe, file)
        yield copy


def probe(path: StrPath) -> tuple[int, float | None]:
    """The channels, and the seconds if the header states them exactly."""
    with _opened(path, path) as container:
        stream = container.streams.audio[0]
        stated = float((stream.duration or 0) * (stream.time_base or 0))
        exact = stated and container.format.name in _LENGTH_TOLERANCE
        return stream.cctx.channels, stated if exact else None


def _decode(path: StrPath, name: StrPath) -> Generator[tuple[np.ndarray, int]]:
    """Blocks, [samples, channels], each with its rate. Both may change in mid-file."""
    with _opened(path, name) as container:
        stream = container.streams.audio[0]
        stated = float((stream.duration or 0) * (stream.time_base or 0))
        seconds, shape, skipped = 0.0, None, None
        for packet in container.demux(stream):
            try:
                frames = packet.decode()
            except av.InvalidDataError as error:
                # Tags, padding and a cut last packet are usual in streams, and FFmpeg skips them.
                if container.format.name in _LENGTH_TOLERANCE:
                    raise
                frames, skipped = [], error
            for frame in frames:
                if shape != (shape := (frame.format.name, frame.layout.name, frame.sample_rate)):
                    to_float = av.AudioResampler("flt")  # changes the sample format only
                for block in to_float.resample(frame):
                    seconds += block.samples / block.sample_rate
                    yield finite(block.to_ndarray()).reshape(block.samples, -1), block.sample_rate
        if skipped and not seconds:
            raise skipped
        if _is_pipe(path):  # its header cannot know its length
            return
        if container.format.name == "wav":
            stated = _stated_wav_seconds(path, stream.cctx.bit_rate)
        if seconds < stated - _LENGTH_TOLERANCE.get(container.format.name, stated):
            raise DuologueError(
                f"{name} is truncated: it holds {seconds:.2f} of {stated:.2f} seconds."
            )


def _stated_wav_seconds(path: StrPath, bits_per_second: int | None) -> float:
    """FFmpeg reports a WAV's length from what is there, so take it from the header's size."""
    with open(path, "rb") as file:
        header = file.read(28)
    if header[12:16] == b"ds64":  # RF64
        size, streamed = int.from_bytes(header[20:], "little"), False
    else:
        size = int.from_bytes(header[4:8], "big" if header[:4] == b"RIFX" else "little")
        streamed = size >= 0x7FFF_0000  # writers that cannot seek back put a huge size there
    if streamed or not bits_per_second or Path(path).stat().st_size >= size:
        return 0.0
    return 8 * size / bits_per_second


def _mix(path: StrPath, name: StrPath, channels: int, audible: bool) -> np.ndarray:
    """Weights for a mean in which no unused channel dilutes, and no inverted one cancels.

    It reads only until every channel has been loud, which is at once in most files.
    """
    peaks, products = np.zeros(channels), np.zeros((channels, channels))
    with closing(_decode(path, name)) as blocks:
        loud_seconds = 0.0
        for block, rate_hz in blocks:
            if block.shape[1] == channels:
                peaks = np.maximum(peaks, np.abs(block.T, order="C").max(1))
                products += block.T @ block
            loud_seconds += (peaks.min() > _UNUSED_CHANNEL) * len(block) / rate_hz
            if loud_seconds > 1:
                break
    used, sizes = peaks >= _UNUSED_CHANNEL * min(1, peaks.max()), np.sqrt(products.diagonal())
    first = used.argmax()
    signs = np.where(products[first] < _INVERTED * sizes[first] * sizes, -1, 1)
    gain = 1.0
    if audible and _FAINT_PEAKS[0] < peaks.max() < _FAINT_PEAKS[1]:
        gain = 3 * _FAINT_PEAKS[1] / peaks.max()
        _logger.info("%s is very quiet, and is raised by %.0f dB.", name, 20 * np.log10(gain))
    return (gain * signs * used / used.sum()).astype(np.float32)


def _mono(
    path: StrPath, channel: int | None, live: bool, audible: bool
) -> Iterator[tuple[np.ndarray, int]]:
    with nullcontext(path) if live else _seekable(path) as file:
        mixes = {} if audible else {1: np.ones(1, np.float32)}  # by the number of channels
        for block, rate_hz in _decode(file, path):
            channels = block.shape[1]
            if channels not in mixes and channel is None:
                even = np.full(channels, 1 / channels, np.float32)
                mixes[channels] = even if _is_pipe(file) else _mix(file, path, channels, audible)
            mono = (
                block @ mixes[channels] if channel is None else block.take(channel, 1, mode="clip")
            )
            yield mono, rate_hz


def read_channels(path: StrPath) -> np.ndarray:
    """A file as float32 [channels, samples] at 24 kHz."""
    nothing = np.zeros(0, np.float32)
    sides = range(probe(path)[0])
    return np.stack([np.concatenate([nothing, *stream_audio(path, side)]) for side in sides])


def stream_audio(
    path: StrPath, channel: int | None = None, *, live: bool = False, audible: bool = False
) -> Iterator[np.ndarray]:
    """A file, or one channel of it, as float32 mono blocks at 24 kHz, in flat memory.

    A pipe is read to its end first, unless it is `live`. Its channels are then simply averaged.
    With `audible`, a mix that is too faint for the listener from end to end is made louder.
    """
    resampler, resampler_rate_hz = None, SAMPLE_RATE_HZ
    nothing = np.zeros(0, np.float32)
    for block, rate_hz in _mono(path, channel, live, audible):
        if rate_hz != resampler_rate_hz:
            if resampler:
                yield resampler.resample_chunk(nothing, last=True)
            resampler = soxr.ResampleStream(rate_hz, SAMPLE_RATE_HZ, 1)
            resampler_rate_hz = rate_hz
        yield resampler.resample_chunk(block) if resampler else block
    if resampler:
        yield resampler.resample_chunk(nothing, last=True)


def read_audio(path: StrPath, *, audible: bool = False) -> np.ndarray:
    """Any audio or video file as float32 mono at 24 kHz. The channels in use are averaged."""
    return np.concatenate([np.zeros(0, np.float32), *stream_audio(path, audible=audible)])


def check_wav_length(path: StrPath, samples: int) -> None:
    """`samples` counts those of all channels."""
    if 2 * samples > _WAV_MAX_BYTES:
        raise DuologueError(f"{path} would pass WAV's limit of 4 GiB. Split the input.")


@contextmanager
def wav_writer(path: StrPath, channels: int = 1) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends [samples] or [samples, channels] to a 16-bit WAV file."""
    if Path(path).suffix.lower() != ".wav":
        raise DuologueError(f"Audio is written as WAV; give {path} the extension .wav.")
    with replacing(path) as scratch, wave.open(str(scratch), "wb") as file:
        file.setparams((channels, 2, SAMPLE_RATE_HZ, 0, "NONE", ""))

        def append(audio: np.ndarray) -> None:
            check_wav_length(path, channels * file.getnframes() + audio.size)
            file.writeframesraw(to_int16(audio).tobytes())

        yield append


def write_audio(path: StrPath, audio: ArrayLike) -> None:
    """Write floats at 24 kHz, [samples] or [samples, channels], as a 16-bit WAV file."""
    array = np.asarray(audio)
    channels = array.shape[1] if array.ndim == 2 else 1
    if array.ndim not in (1, 2) or not 1 <= channels <= _MOST_CHANNELS:
        raise DuologueError(
            f"audio has shape {list(array.shape)}; it must be [samples], or [samples, channels] "
            f"with at most {_MOST_CHANNELS} channels."
        )
    with wav_writer(path, channels) as append:
        append(as_samples(array.ravel()))
