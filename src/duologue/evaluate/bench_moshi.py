"""A step of the Moshi family's published shapes, on random weights, beside upstream's."""

import dataclasses
import gc
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn

from duologue.audio import FRAME_SAMPLES
from duologue.checkpoints.kyutai_config import KyutaiConfig, model_config
from duologue.checkpoints.loading import assign, skeleton
from duologue.evaluate.bench_codec import installed, seconds_taken
from duologue.evaluate.llama_cpp import llama_cpp_step_seconds
from duologue.evaluate.report import Report, Row
from duologue.kernels import packing
from duologue.layers.linear import Linear
from duologue.models.mimi import Mimi, MimiConfig
from duologue.models.moshi import RQTransformer
from duologue.quantize import quantize_
from duologue.runtime import rows as state_rows
from duologue.runtime.batch import Batch, Request, RowSettings
from duologue.runtime.codec import Codec, CodecStream
from duologue.runtime.generator import Generator
from duologue.runtime.precision import VOICE_FRAMES, cost, read_bandwidth
from duologue.runtime.sampling import Sampling

_SMALL: dict[str, Any] = {
    "dim": 2048,
    "num_layers": 16,
    "num_heads": 16,
    "text_card": 8000,
    "n_q": 32,
}
SHAPES = {
    "moshi": KyutaiConfig(),
    "stt-1b": KyutaiConfig(model_type="stt", context=750, dep_q=0, delays=(0,) * 33, **_SMALL),
    "tts-1.6b": KyutaiConfig(
        model_type="tts", context=500, dep_q=32, delays=(0, 0, *[2] * 31), cross_attention=True,
        depformer_num_layers=4, depformer_dim_feedforward=3072, depformer_low_rank_embeddings=128,
        depformer_weights_per_step_schedule=(*range(8), *[8] * 8, *[9] * 8, *[10] * 8),
        demux_second_text_stream=True, fuser={"cross": ["voice"]},
        conditioners={"voice": {"type": "tensor", "tensor": {"dim": 512}}}, **_SMALL,
    ),
}  # fmt: skip
_STEPS = 30


def _random_model(settings: KyutaiConfig, bits: int, device: str) -> RQTransformer:
    """Every panel of a matrix holds the same random weights, each in memory of its own."""
    model, tensors = skeleton(lambda: RQTransformer(model_config(settings))), {}
    for name, shape in model.state_dict().items():
        owner = model.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, Linear) and name.endswith(".weight"):
            stored = owner.stored_bits(bits)
            width = packing.panel_width(owner.rows, stored)
            panel = packing.pack(torch.randn(width, owner.inputs) / owner.inputs**0.5, stored)
            tensors[name] = panel.expand(-(-owner.rows // width), -1)
        elif isinstance(owner, nn.Embedding):
            tensors[name] = torch.randn(shape.shape[1]).bfloat16().repeat(len(shape), 1)
        else:
            tensors[name] = torch.ones(shape.shape)
    assign(model, tensors)
    quantize_(model, bits, device)
    return model


@torch.inference_mode()
def _stepper(
    model: RQTransformer, steps: int, size: int, context: int, cache_bits: int
) -> Callable[[], object]:
    batch = Batch(
        Generator(model, steps=steps), size, ring_bits=cache_bits, memory_length=VOICE_FRAMES
    )
    settings = RowSettings(
        text=Sampling(temperature=0.7, top_k=25), audio=Sampling(temperature=0.8)
    )
    requests = {batch.join(settings, np.random.default_rng(row)): Request() for row in range(size)}
    for ring in state_rows.leaves(batch.state.temporal.rings):
        ring.fill_(1)  # untouched pages would all be one page, and always in cache
    batch.state.temporal.position.fill_(context)
    return lambda: batch.step(requests)


def _coder(settings: KyutaiConfig, codec: Codec, size: int) -> Callable[[], None]:
    stream, silence = CodecStream(codec, size), np.zeros((size, FRAME_SAMPLES), np.float32)
    codes = np.zeros((size, settings.spoken_codebooks, 1), np.int64)

    def code() -> None:
        if settings.heard_codebooks:
            stream.encode_rows(silence)
        if settings.spoken_codebooks:
            stream.decode_rows(codes)

    return code


def _timed(step: Callable[[], object], code: Callable[[], object], rounds: int) -> dict[str, float]:
    """The first rounds compile and record."""
    timed = [(seconds_taken(step), seconds_taken(code)) for _ in range(rounds)]
    step_ms, codec_ms = (1e3 * np.median(timed[rounds // 3 :], 0)).tolist()
    return {"step ms": step_ms, "with Mimi ms": step_ms + codec_ms}


@torch.no_grad()
def _upstream(device: str) -> dict[str, float]:
    """On a GPU it compiles, and replays CUDA graphs, as it does by default."""
    os.environ.setdefault("NO_TORCH_COMPILE", "1" if device == "cpu" else "")
    from moshi.models import LMGen, loaders

    model = loaders.get_moshi_lm(None, device="meta").to_empty(device=device)
    for parameter in model.parameters():
        parameter.fill_(1e-3)
    generator, mimi = LMGen(model), loaders.get_mimi(None, device=device)
    codes = torch.zeros(1, 8, 1, dtype=torch.long, device=device)
    silence = torch.zeros(1, 1, FRAME_SAMPLES)

    def step() -> None:
        if (tokens := generator.step(codes)) is not None:
            tokens.cpu()

    with generator.streaming(1), mimi.streaming(1):
        rounds = 6 if device == "cpu" else _STEPS
        return _timed(step, lambda: mimi.decode(mimi.encode(silence.to(device))).cpu(), rounds)


def bench_moshi(
    shape: str,
    bits: int,
    cache_bits: int,
    sizes: list[int],
    context: int | None,
    device: str,
    peers: bool,
) -> Report:
    settings = SHAPES[shape]
    context = min(context or settings.context, settings.context)
    model, steps = _random_model(settings, bits, device), settings.spoken_codebooks
    mimi = Mimi(MimiConfig(codebooks=max(steps, settings.heard_codebooks)))
    quantize_(mimi, 16, device)
    shortened = dataclasses.replace(settings, context=context)
    shapes = skeleton(lambda: RQTransformer(model_config(shortened)))
    rows: list[Row] = []
    for size in sizes:
        step = _stepper(model, steps, size, context, cache_bits)
        row: Row = {"system": "duologue", "rows": size, "context": context}
        row |= (timed := _timed(step, _coder(settings, Codec(mimi), size), _STEPS))
        if size == 1 and device == "cpu":
            row["resident GB"] = psutil.Process().memory_info().rss / 1e9
            moved = cost(shapes, steps, bits, cache_bits).frame_bytes / timed["step ms"] * 1e3
            row["GB/s"], row["read bandwidth GB/s"] = moved / 1e9, read_bandwidth() / 1e9
        rows.append(row)
        del step
    if peers and device == "cpu":  # the work that llama.cpp is given
        step = _stepper(model, 0, 1, 0, cache_bits)
        seconds = np.median([seconds_taken(step) for _ in range(_STEPS)][2:])
        rows.append(
            {"system": "duologue, temporal only", "rows": 1, "context": 0, "step ms": 1e3 * seconds}
        )
        del step
    del model
    gc.collect()
    temporal = model_config(settings).temporal
    others: dict[str, Callable[[], Row]] = {}
    if peers and device == "cpu":
        others["llama.cpp, Q4_0, temporal only"] = lambda: {
            "context": 0,
            "step ms": 1e3 * llama_cpp_step_seconds(temporal, settings.text_card),
        }
    if peers and shape == "moshi":
        others["moshi, bfloat16"] = lambda: {"context": temporal.context, **_upstream(device)}
    rows += [{"system": name, "rows": 1, **row} for name, row in installed(others).items()]
    return Report(f"{shape}, {bits} bits, {cache_bits}-bit cache", rows)
