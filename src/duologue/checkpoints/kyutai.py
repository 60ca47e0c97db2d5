"""A Moshi-family model in Kyutai's layout: finding its files, loading it, and writing it back."""

import dataclasses
import json
import shutil
from collections import defaultdict
from functools import cached_property
from pathlib import Path

import safetensors.torch
import sentencepiece
import torch
from torch import Tensor

from duologue.checkpoints import mimi
from duologue.checkpoints.hub import TensorFiles, find_file, model_file, model_folder, read_json
from duologue.checkpoints.kyutai_config import model_config, parse_config
from duologue.checkpoints.kyutai_weights import fused_name, names, read_tensors
from duologue.checkpoints.loading import Device, NamedTensors, load_model, packed_bits
from duologue.checkpoints.mimi_layouts import in_kyutai_layout
from duologue.errors import DuologueError
from duologue.files import StrPath, replacing_folder
from duologue.models.moshi import RQTransformer

NAMES = {
    "moshi": "kyutai/moshiko-pytorch-bf16",
    "moshiko": "kyutai/moshiko-pytorch-bf16",
    "moshika": "kyutai/moshika-pytorch-bf16",
    "personaplex": "nvidia/personaplex-7b-v1",
    "hibiki": "kyutai/hibiki-1b-pytorch-bf16",
    "stt": "kyutai/stt-1b-en_fr",
    "tts": "kyutai/tts-1.6b-en_fr",
}
_WEIGHTS, _ADAPTER, _MERGED = "model.safetensors", "lora.safetensors", "consolidated.safetensors"
_MIMI, _TOKENIZER = "tokenizer-e351c8d8-checkpoint125.safetensors", "tokenizer_spm_32k_3.model"


class KyutaiCheckpoint:
    """Files are fetched only when they are first needed."""

    def __init__(self, source: StrPath, base: StrPath | None = None) -> None:
        """`base` has whatever a fine-tuned model lacks. moshi-finetune's default is ours too."""
        self.source = source if Path(source).is_dir() else NAMES.get(str(source), source)
        self._base = NAMES.get(str(base or "moshi"), base) or ""
        self._config_path = find_file(self.source, "config.json")
        table = read_json(self._config_path) if self._config_path else {}
        self.settings = parse_config(table, str(self._config_path))
        self.config = model_config(self.settings)

    def _own(self, name: str) -> Path | None:
        return find_file(self.source, name)

    @cached_property
    def _tuned(self) -> tuple[Path | None, Path | None]:
        """What fine-tuning left: whole weights, or else an adapter."""
        s = self.settings
        if Path(self.source).is_dir() and (merged := self._own(_MERGED)):
            return merged, None
        return None, model_file(
            self.source, s.lora_name or _ADAPTER
        ) if s.lora or s.lora_name else None

    def _file(self, name: str) -> Path:
        return self._own(name) or model_file(self._base if any(self._tuned) else self.source, name)

    @cached_property
    def weights(self) -> Path:
        usual = "model.q8.safetensors" if self.settings.quantize else _WEIGHTS
        return self._tuned[0] or self._file(self.settings.moshi_name or usual)

    @property
    def codec_source(self) -> StrPath:
        """Every published model brings the same Mimi; a folder may leave it out."""
        name = self.settings.mimi_name
        return self._file(name) if name else self._own(_MIMI) or mimi.PUBLISHED

    @cached_property
    def tokenizer(self) -> sentencepiece.SentencePieceProcessor:
        path = self._file(self.settings.tokenizer_name or _TOKENIZER)
        try:
            tokenizer = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
        except RuntimeError as error:
            raise DuologueError(f"{path} is not a SentencePiece model.") from error
        if len(tokenizer) != self.settings.text_card:
            raise DuologueError(
                f"{path} has {len(tokenizer)} pieces; the model has {self.settings.text_card}."
            )
        return tokenizer

    @property
    def packed_bits(self) -> int | None:
        """The precision of a folder that `duologue quantize` wrote."""
        path = Path(self.source, _WEIGHTS)
        return packed_bits(path) if path.is_file() else None

    def tensors(self) -> NamedTensors:
        if self.packed_bits:
            raise DuologueError(f"{self.source} is already quantized. Use the original.")
        return read_tensors(self.settings, self.config, self.weights, self._tuned[1])

    def load(self, *, bits: int | None, device: Device = "cpu") -> RQTransformer:
        files = [path for path in (self.weights, self._tuned[1], self._config_path) if path]
        return load_model(
            lambda: RQTransformer(self.config), self.tensors, files, bits=bits, device=device
        )

    def export(self, folder: Path, dtype: torch.dtype = torch.bfloat16) -> None:
        """One self-contained folder of plain weights, with any adapter merged."""
        with replacing_folder(folder) as scratch:
            safetensors.torch.save_file(self._fused(dtype), scratch / _WEIGHTS)
            self.write_companions(scratch)

    def write_companions(self, folder: Path) -> None:
        """Everything that goes beside a model.safetensors."""
        (folder / _TOKENIZER).write_bytes(self.tokenizer.serialized_model_proto())
        if Path(codec := self.codec_source).is_file():
            shutil.copyfile(codec, folder / _MIMI)
        else:
            tensors = in_kyutai_layout(TensorFiles(model_folder(codec)))
            safetensors.torch.save_file(tensors, folder / _MIMI)
        table = dataclasses.asdict(self.settings)
        table |= {"moshi_name": _WEIGHTS, "mimi_name": _MIMI, "tokenizer_name": _TOKENIZER}
        for key in (
            "quantize",
            "lora",
            "lora_rank",
            "lora_scaling",
            "lora_name",
            "mimi_config_name",
        ):
            del table[key]
        if self.settings.conditioners is None:
            del table["conditioners"], table["fuser"]
        (folder / "config.json").write_text(json.dumps(table, indent=1))

    def _fused(self, dtype: torch.dtype) -> dict[str, Tensor]:
        parts: dict[str, list[Tensor]] = defaultdict(list)
        for name, (_, tensor) in zip(names(self.config), self.tensors(), strict=True):
            if name.theirs.endswith(("alpha", "learnt_padding")):
                parts[name.theirs] = [tensor.to(dtype)[None, None]]  # one norm serves many layers
            else:
                parts[fused_name(name.theirs)].append(tensor.to(dtype))
        c = self.config
        if c.paired_text and c.depth and c.depth_rank:  # unused, and upstream insists on it
            parts["depformer_text_emb.low_rank.weight"] = [
                torch.zeros(c.depth.width, c.depth_rank, dtype=dtype)
            ]
        return {name: torch.cat(each) if each[1:] else each[0] for name, each in parts.items()}
