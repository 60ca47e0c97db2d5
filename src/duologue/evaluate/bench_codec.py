"""Mimi's speed and agreement, beside its peers in the same run."""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from duologue.audio import FRAME_SAMPLES, SAMPLE_RATE_HZ
from duologue.evaluate import peers
from duologue.evaluate.report import Report, Row
from duologue.runtime.codec import Codec, load_codec

_ROUNDS = 5  # peers take turns, since memory bandwidth drifts from minute to minute
_WARM_UP_FRAMES = 3


def seconds_taken(work: Callable[..., object], *arguments: Any) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def installed(makers: dict[str, Callable[[], Any]]) -> dict[str, Any]:
    made = {}
    for name, make in makers.items():
        try:
            made[name] = make()
        except ModuleNotFoundError:
            print(
                f"{name} is not installed, so it is left out. See docs/benchmarks.md.",
                file=sys.stderr,
            )
    return made


def _streaming(codec: Codec, audio: np.ndarray) -> list[Row]:
    stream = codec.stream()
    others = installed({"moshi": peers.moshi_streams, "rustymimi": peers.rustymimi_streams})
    steps = {"duologue": lambda frame: stream.decode(stream.encode(frame))}
    steps |= {name: start() for name, start in others.items()}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for frames in np.array_split(audio.reshape(-1, FRAME_SAMPLES), _ROUNDS):
        for name, step in steps.items():
            times[name] += [seconds_taken(step, frame) for frame in frames][_WARM_UP_FRAMES:]
    return _compared(
        "stream, encode + decode", "ms a frame", {n: 1e3 * np.mean(t) for n, t in times.items()}
    )


def _compared(measure: str, unit: str, costs: dict[str, Any]) -> list[Row]:
    return [
        {"measure": measure, "system": name, "value": float(cost), "unit": unit}
        | ({} if name == "duologue" else {"times ours": float(cost / costs["duologue"])})
        for name, cost in costs.items()
    ]


def _whole_files(codecs: dict[str, Any], audio: np.ndarray) -> list[Row]:
    rows = []
    for verb, given in (("encode", audio), ("decode", codecs["duologue"].encode(audio))):
        rounds = [
            [seconds_taken(getattr(c, verb), given) for c in codecs.values()]
            for _ in range(_ROUNDS)
        ]
        costs = 1e3 * np.median(rounds, 0) / (len(audio) / SAMPLE_RATE_HZ)
        rows += _compared(
            f"whole file, {verb}", "ms a second", dict(zip(codecs, costs, strict=True))
        )
    return rows


def agreement(codec: Codec, audio: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    """The share of codes that equal `reference`, in percent, for each way of encoding."""
    rng, stream = np.random.default_rng(0), codec.stream()
    cuts = np.sort(rng.integers(len(audio), size=len(audio) // (2 * FRAME_SAMPLES)))
    ways = {
        "offline": codec.encode(audio),
        "random chunks": np.concatenate([stream.encode(c) for c in np.split(audio, cuts)], 1),
        "beside other rows": codec.encode_batch([audio[::-1], audio, audio[len(audio) // 2 :]])[1],
    }
    return {way: 100 * float(np.mean(codes == reference)) for way, codes in ways.items()}


def bench_codec(audio: np.ndarray, bits: int, device: str) -> Report:
    """`audio` is whole frames of speech."""
    codec = load_codec(bits=bits, device=device)
    offline = {"duologue": codec, **installed({"transformers": peers.TransformersMimi})}
    rows = _streaming(codec, audio) + _whole_files(offline, audio)
    if "transformers" in offline:
        reference = offline["transformers"].encode(audio)
        for precision, ours in {bits: codec, 32: load_codec(bits=32, device=device)}.items():
            for way, percent in agreement(ours, audio, reference).items():
                measure, system = f"codes as transformers', {way}", f"duologue, {precision} bits"
                rows.append({"measure": measure, "system": system, "value": percent, "unit": "%"})
    return Report("codec", rows)
