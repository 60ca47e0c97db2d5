"""A Moshi-family model in Kyutai's layout: finding its files, loading it, and writing it back."""

import contextlib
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
VOICES = "voices.tgz"
_NOT_EXPORTED = ("quantize", "lora", "mimi_config_name", "packed_bits")
_WEIGHTS, _ADAPTER, _MERGED = "model.safetensors", "lora.safetensors", "consolidated.safetensors"
_MIMI, _TOKENIZER = "tokenizer-e351c8d8-checkpoint125.safetensors", "tokenizer_spm_32k_3.model"


class KyutaiCheckpoint:
    """Files are fetched only when they are first needed."""

    def __init__(self, source: StrPath, base: StrPath | None = None) -> None:
        """`base` has whatever a fine-tuned model lacks. moshi-finetune's default is ours too."""
        # A folder that merely shares a model's name, such as one for outputs, does not hide it.
        is_model = any(Path(source).glob("*.safetensors"))
        self.source = source if is_model else NAMES.get(str(source), source)
        self._base_source = base or "moshi"
        self._config_path = find_file(self.source, "config.json")
        table = read_json(self._config_path) if self._config_path else {}
        self.settings = parse_config(table, str(self._config_path))
        self.config = model_config(self.settings)

    @cached_property
    def _merged(self) -> Path | None:
        """Whole weights, as fine-tuning leaves them."""
        return find_file(self.source, _MERGED) if Path(self.source).is_dir() else None

    @cached_property
    def _adapter(self) -> Path | None:
        s = self.settings
        if self._merged or not (s.lora or s.lora_name):
            return None
        return model_file(self.source, s.lora_name or _ADAPTER)

    @cached_property
    def _base(self) -> "KyutaiCheckpoint":
        base = KyutaiCheckpoint(self._base_source)
        for key in ("dim", "num_layers", "n_q", "text_card"):
            if (ours := getattr(self.settings, key)) != (theirs := getattr(base.settings, key)):
                raise DuologueError(
                    f"{self.source} has {key} {ours}, and {base.source} has {theirs}. "
                    "Name the model that it was tuned from with --base."
                )
        return base

    def file(self, name: str) -> Path:
        if path := find_file(self.source, name):
            return path
        return model_file(self._base.source if self._merged or self._adapter else self.source, name)

    @cached_property
    def weights(self) -> Path:
        s = self.settings
        name = s.moshi_name or ("model.q8.safetensors" if s.quantize else _WEIGHTS)
        if not self._adapter:
            return self._merged or model_file(self.source, name)
        path = find_file(self.source, name) or self._base.weights
        if packed_bits(path):
            raise DuologueError(
                f"{path} is quantized, so {self._adapter} cannot be merged into it. "
                "Give the original as the base, and quantize the result."
            )
        return path

    @property
    def codec_source(self) -> StrPath:
        """Every published model brings the same Mimi; a folder may leave it out."""
        name = self.settings.mimi_name
        return self.file(name) if name else find_file(self.source, _MIMI) or mimi.PUBLISHED

    @cached_property
    def tokenizer(self) -> sentencepiece.SentencePieceProcessor:
        path = self.file(self.settings.tokenizer_name or _TOKENIZER)
        try:
            tokenizer = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
        except RuntimeError as error:
            raise DuologueError(f"{path} is not a SentencePiece model.") from error
        if len(tokenizer) != self.settings.text_card:
            raise DuologueError(
                f"{path} has {len(tokenizer)} pieces; the model has {self.settings.text_card}."
            )
        return tokenizer

    def tensors(self) -> NamedTensors:
        if self.settings.packed_bits:
            raise DuologueError(f"{self.source} is already quantized. Use the original.")
        return read_tensors(self.settings, self.config, self.weights, self._adapter)

    def load(self, *, bits: int | None, device: Device = "cpu") -> RQTransformer:
        files = [path for path in (self.weights, self._adapter, self._config_path) if path]
        return load_model(
            lambda: RQTransformer(self.config), self.tensors, files, bits=bits, device=device
        )

    def export(self, folder: Path, dtype: torch.dtype = torch.bfloat16) -> None:
        """One self-contained folder of plain weights, with any adapter merged."""
        with replacing_folder(folder) as scratch:
            safetensors.torch.save_file(self._fused(dtype), scratch / _WEIGHTS)
            self.write_companions(scratch)

    def write_companions(self, folder: Path, bits: int | None = None) -> None:
        """Everything that goes beside a model.safetensors, which is packed if `bits` is given."""
        (folder / _TOKENIZER).write_bytes(self.tokenizer.serialized_model_proto())
        if Path(codec := self.codec_source).is_file():
            shutil.copyfile(codec, folder / _MIMI)
        else:
            tensors = in_kyutai_layout(TensorFiles(model_folder(codec)))
            safetensors.torch.save_file(tensors, folder / _MIMI)
        if self.settings.model_type == "personaplex":
            with contextlib.suppress(DuologueError):  # it works without packaged voices
                shutil.copyfile(self.file(VOICES), folder / VOICES)
        table = dataclasses.asdict(self.settings)
        table = {key: value for key, value in table.items() if not key.startswith(_NOT_EXPORTED)}
        table |= {"moshi_name": _WEIGHTS, "mimi_name": _MIMI, "tokenizer_name": _TOKENIZER}
        if bits:
            table["packed_bits"] = bits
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
