"""Other implementations of Mimi, as black boxes to measure against. None is needed to run."""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from duologue.checkpoints.hub import TensorFiles, model_folder
from duologue.checkpoints.mimi import PUBLISHED
from duologue.checkpoints.mimi_layouts import in_kyutai_layout

# Starts a stream, and returns a function that encodes and decodes one frame of it.
StreamFactory = Callable[[], Callable[[np.ndarray], object]]


@functools.cache
def _kyutai_file() -> tuple[tempfile.TemporaryDirectory[str], str]:
    """The published weights under the names that `moshi` and `rustymimi` read."""
    folder = tempfile.TemporaryDirectory()
    path = Path(folder.name) / "mimi.safetensors"
    safetensors.torch.save_file(in_kyutai_layout(TensorFiles(model_folder(PUBLISHED))), path)
    return folder, str(path)


def moshi_streams() -> StreamFactory:
    os.environ.setdefault("NO_TORCH_COMPILE", "1")  # its compilation is meant for CUDA
    from moshi.models.loaders import get_mimi

    mimi = get_mimi(_kyutai_file()[1], device="cpu", num_codebooks=8)
    mimi.streaming_forever(1)

    @torch.no_grad()
    def step(frame: np.ndarray) -> object:
        return mimi.decode(mimi.encode(torch.from_numpy(frame)[None, None]))

    def start() -> Callable[[np.ndarray], object]:
        mimi.reset_streaming()
        return step

    return start


def rustymimi_streams() -> StreamFactory:
    import rustymimi

    def start() -> Callable[[np.ndarray], object]:
        mimi = rustymimi.Tokenizer(_kyutai_file()[1], num_codebooks=8)
        return lambda frame: mimi.decode_step(mimi.encode_step(frame[None, None]))

    return start


class TransformersMimi:
    def __init__(self, codebooks: int = 8) -> None:
        from transformers import MimiModel

        self._model: Any = MimiModel.from_pretrained(model_folder(PUBLISHED))
        self._codebooks = codebooks

    @torch.no_grad()
    def encode(self, audio: np.ndarray) -> np.ndarray:
        encoded = self._model.encode(
            torch.from_numpy(audio)[None, None], num_quantizers=self._codebooks
        )
        return encoded.audio_codes[0].numpy()

    @torch.no_grad()
    def decode(self, codes: np.ndarray) -> np.ndarray:
        return self._model.decode(torch.from_numpy(codes)[None]).audio_values[0, 0].numpy()
