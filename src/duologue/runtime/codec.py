"""Mimi for callers: NumPy in and out, whole clips or streams."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike

from duologue.audio import FRAME_SAMPLES
from duologue.audio.samples import Framer, as_samples, whole_frames
from duologue.checkpoints.loading import Device
from duologue.checkpoints.mimi import PUBLISHED, load_mimi
from duologue.errors import DuologueError
from duologue.files import StrPath
from duologue.models.mimi import Mimi
from duologue.runtime.graph import Replayed, graph_rows
from duologue.runtime.inference import inference
from duologue.runtime.together import Row, Steps, Work, advance, run_alone

# Frames through the model at once: enough to reuse each weight, few enough to stay in cache.
CHUNK_FRAMES = 24


class CodecStream:
    """One conversation's encoder and decoder. The two are independent of each other."""

    def __init__(self, codec: Codec, rows: int = 1) -> None:
        self._codec, self._rows = codec, rows
        self._framer = Framer()

    @cached_property
    def _encoder(self) -> Row:
        return Row(self._codec.model.encoder.init_state(self._rows))

    @cached_property
    def _decoder(self) -> Row:
        return Row(self._codec.model.decoder.init_state(self._rows))

    def encode(self, chunk: ArrayLike) -> np.ndarray:
        """Samples -> codes [K, frames], for each frame that this chunk completes."""
        return self.encode_rows(self._framer.push(chunk).reshape(1, -1))[0]

    def flush(self) -> np.ndarray:
        """Codes for the last, partial frame, filled up with silence."""
        return self.encode_rows(self._framer.flush().reshape(1, -1))[0]

    def decode(self, codes: ArrayLike) -> np.ndarray:
        """Codes [K, frames] -> 1,920 samples for each frame."""
        return self.decode_rows(self._codec.check_codes(codes)[None])[0]

    def encode_rows(self, audio: np.ndarray) -> np.ndarray:
        """Checked whole frames, [rows, samples] -> [rows, K, frames]"""
        return run_alone(self.encoding(audio))

    def decode_rows(self, codes: np.ndarray) -> np.ndarray:
        """Checked codes, [rows, K, frames] -> [rows, samples]"""
        return run_alone(self.decoding(codes))

    def encoding(self, audio: np.ndarray) -> Steps[np.ndarray]:
        """`encode_rows`, beside other streams that bring as many frames."""
        return (yield Work(self._codec._encode_streams, (self._encoder, audio)))

    def decoding(self, codes: np.ndarray) -> Steps[np.ndarray]:
        return (yield Work(self._codec._decode_streams, (self._decoder, codes)))


class Codec:
    def __init__(self, model: Mimi) -> None:
        self.model = model
        self.codebooks = model.config.codebooks
        self.device = model.semantic.vectors.device
        on_gpu = self.device.type == "cuda"
        self._encode_frame = Replayed(model.encode) if on_gpu else model.encode
        self._decode_frame = Replayed(model.decode) if on_gpu else model.decode

    def prepare(self, streams: int, codebooks: int) -> None:
        """On a GPU, record the graphs for up to so many streams, so that no frame waits for one."""
        if self.device.type == "cuda":
            for size in sorted({graph_rows(count + 1) for count in range(streams)}):
                stream = CodecStream(self, size)
                codes = stream.encode_rows(np.zeros((size, FRAME_SAMPLES), np.float32))
                stream.decode_rows(codes[:, :codebooks])

    def stream(self) -> CodecStream:
        return CodecStream(self)

    def encode(self, audio: ArrayLike) -> np.ndarray:
        """Samples -> codes [K, frames]. Silence fills up the last frame."""
        return CodecStream(self).encode_rows(whole_frames(as_samples(audio))[None])[0]

    def decode(self, codes: ArrayLike) -> np.ndarray:
        """Codes [K, frames], from the first K codebooks -> 1,920 samples for each frame."""
        return self.stream().decode(codes)

    def encode_batch(self, clips: Sequence[ArrayLike]) -> list[np.ndarray]:
        """Encode clips side by side, one row each. The codes are those that `encode` gives."""
        rows = [whole_frames(as_samples(clip)) for clip in clips]
        if not rows:
            return []
        codes = CodecStream(self, len(rows)).encode_rows(_stacked(rows))
        return [c[:, : len(row) // FRAME_SAMPLES] for c, row in zip(codes, rows, strict=True)]

    def decode_batch(self, clips: Sequence[ArrayLike]) -> list[np.ndarray]:
        rows = [self.check_codes(clip) for clip in clips]
        if not rows:
            return []
        if len(counts := {len(row) for row in rows}) > 1:
            raise DuologueError(f"Clips have {sorted(counts)} codebooks; a batch needs one count.")
        audio = CodecStream(self, len(rows)).decode_rows(_stacked(rows))
        return [a[: row.shape[1] * FRAME_SAMPLES] for a, row in zip(audio, rows, strict=True)]

    @inference
    def _encode_streams(self, items: list[tuple[Row, np.ndarray]]) -> list[np.ndarray]:
        rows, audio = _gathered(items)
        frames, step = audio.shape[1] // FRAME_SAMPLES, max(1, CHUNK_FRAMES // len(audio))
        codes = np.empty((len(audio), self.codebooks, frames), np.int64)
        encode = self._encode_frame if frames == 1 else self.model.encode
        for first in range(0, frames, step):
            piece = audio[:, first * FRAME_SAMPLES : (first + step) * FRAME_SAMPLES]
            made = advance(encode, torch.from_numpy(piece).to(self.device), rows)
            codes[..., first : first + step] = made.cpu().numpy()
        return np.split(codes, len(rows))

    @inference
    def _decode_streams(self, items: list[tuple[Row, np.ndarray]]) -> list[np.ndarray]:
        rows, codes = _gathered(items)
        frames, step = codes.shape[2], max(1, CHUNK_FRAMES // len(codes))
        audio = np.empty((len(codes), frames * FRAME_SAMPLES), np.float32)
        decode = self._decode_frame if frames == 1 else self.model.decode
        for first in range(0, frames, step):
            piece = torch.from_numpy(codes[..., first : first + step]).to(self.device)
            made = advance(decode, piece, rows)
            audio[:, first * FRAME_SAMPLES : (first + step) * FRAME_SAMPLES] = made.cpu().numpy()
        return np.split(audio, len(rows))

    def check_codes(self, codes: ArrayLike) -> np.ndarray:
        array, size = np.asarray(codes), self.model.config.codebook_size
        if array.ndim != 2 or array.dtype.kind not in "iu" or not 1 <= len(array) <= self.codebooks:
            raise DuologueError(
                f"Codes are {array.dtype} {list(array.shape)}; they must be integers, "
                f"[1 to {self.codebooks} codebooks, frames]. `load_codec(codebooks=)` loads more."
            )
        if array.size and not 0 <= array.min() <= array.max() < size:
            raise DuologueError(
                f"Codes run from {array.min()} to {array.max()}; they must be 0 to {size - 1}."
            )
        return array.astype(np.int64)


def _gathered(items: list[tuple[Row, np.ndarray]]) -> tuple[Sequence[Row], np.ndarray]:
    rows, arrays = zip(*items, strict=True)
    return rows, arrays[0] if len(rows) == 1 else np.concatenate(arrays)  # a file is not copied


def _stacked(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Pad the ends, which a causal model cannot see from earlier frames."""
    stacked = np.zeros((len(rows), *max(row.shape for row in rows)), rows[0].dtype)
    for target, row in zip(stacked, rows, strict=True):
        target[..., : row.shape[-1]] = row
    return stacked


def load_codec(
    source: StrPath = PUBLISHED, *, codebooks: int = 8, device: Device = "cpu", bits: int = 16
) -> Codec:
    """Mimi, from a hub id or a folder, with the first 1 to 32 of its codebooks."""
    source = PUBLISHED if source == "mimi" else source
    return Codec(load_mimi(source, codebooks=codebooks, bits=bits, device=device))
