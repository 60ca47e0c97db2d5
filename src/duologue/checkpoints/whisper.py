"""Whisper in the layout of `transformers`, as in openai/whisper-*."""

from pathlib import Path
from typing import Any

import torch

from duologue.audio.mel import mel_filters
from duologue.checkpoints.hub import TensorFiles, find_file, model_folder, read_json
from duologue.checkpoints.loading import Device, NamedTensors, load_model, stack_taps
from duologue.errors import DuologueError
from duologue.files import StrPath
from duologue.layers.transformer import TransformerConfig
from duologue.models.whisper import FFT_SAMPLES, RATE_HZ, Whisper, WhisperConfig

_FILES = ("config.json", "generation_config.json", "tokenizer.json")

_SELF = {
    "qkv.norm": ["self_attn_layer_norm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.out_proj"],
    "up.norm": ["final_layer_norm"],
    "up": ["fc1"],
    "down": ["fc2"],
}
_CROSS = {
    "cross_q.norm": ["encoder_attn_layer_norm"],
    "cross_q": ["encoder_attn.q_proj"],
    "cross_kv": ["encoder_attn.k_proj", "encoder_attn.v_proj"],
    "cross_out": ["encoder_attn.out_proj"],
}


def _config(theirs: dict[str, Any]) -> WhisperConfig:
    def side(name: str, context: int) -> TransformerConfig:
        return TransformerConfig(
            width=theirs["d_model"],
            layers=theirs[f"{name}_layers"],
            heads=theirs[f"{name}_attention_heads"],
            hidden=theirs[f"{name}_ffn_dim"],
            context=context,
            activation="gelu",
            norm="layer",
            bias=True,
            rope_period=None,
        )

    return WhisperConfig(
        bands=theirs["num_mel_bins"],
        vocabulary=theirs["vocab_size"],
        encoder=side("encoder", theirs["max_source_positions"]),
        decoder=side("decoder", theirs["max_target_positions"]),
    )


def _tensors(files: TensorFiles, c: WhisperConfig) -> NamedTensors:
    def stacked(ours: str, theirs: list[str]) -> NamedTensors:
        weight = torch.cat([files[f"model.{name}.weight"] for name in theirs])
        yield f"{ours}.weight", stack_taps(weight) if weight.ndim == 3 else weight
        zeros = torch.zeros(c.encoder.width)  # keys have no bias
        biases = [zeros if n.endswith("k_proj") else files[f"model.{n}.bias"] for n in theirs]
        yield f"{ours}.bias", torch.cat(biases)

    yield "mel.weight", torch.from_numpy(mel_filters(c.bands, FFT_SAMPLES, RATE_HZ, RATE_HZ / 2))
    yield from stacked("conv.linear", ["encoder.conv1"])
    yield from stacked("downsample.linear", ["encoder.conv2"])
    yield from stacked("encoder_norm", ["encoder.layer_norm"])
    yield from stacked("head.norm", ["decoder.layer_norm"])
    yield "audio_positions", files["model.encoder.embed_positions.weight"]
    yield "text_positions.weight", files["model.decoder.embed_positions.weight"]
    yield "embedding.weight", files["model.decoder.embed_tokens.weight"]
    yield "head.weight", files["model.decoder.embed_tokens.weight"]
    for side, layers, names in (
        ("encoder", c.encoder.layers, _SELF),
        ("decoder", c.decoder.layers, _SELF | _CROSS),
    ):
        for n in range(layers):
            for ours, theirs in names.items():
                yield from stacked(
                    f"{side}.blocks.{n}.{ours}", [f"{side}.layers.{n}.{t}" for t in theirs]
                )


def whisper_folder(source: StrPath) -> Path:
    config = find_file(source, "config.json")  # refuses before the weights download
    if not config or read_json(config).get("model_type") != "whisper":
        raise DuologueError(f"{source} is not a Whisper model; try openai/whisper-base.")
    return model_folder(source, _FILES)


def load_whisper(folder: Path, *, bits: int | None, device: Device = "cpu") -> Whisper:
    config, files = _config(read_json(folder / "config.json")), TensorFiles(folder)
    return load_model(
        lambda: Whisper(config),
        lambda: _tensors(files, config),
        files.paths,
        bits=bits,
        device=device,
    )
