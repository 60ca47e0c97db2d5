"""A Moshi-family model in Kyutai's layout: finding its files, loading it, and writing it back."""

import contextlib
import dataclasses
import shutil
from functools import cached_property
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from duologue.checkpoints import mimi
from duologue.checkpoints.hub import TensorFiles, find_file, model_file, model_folder, read_json
from duologue.checkpoints.kyutai_config import (
    KyutaiConfig,
    config_json,
    model_config,
    parse_config,
    with_depth_steps,
)
from duologue.checkpoints.kyutai_weights import read_tensors, training_facts
from duologue.checkpoints.kyutai_writing import (
    ADAPTER,
    CODEC_FOLDER,
    MIMI,
    WEIGHTS,
    copy_codec,
    weights_check,
    write_weights,
)
from duologue.checkpoints.loading import Device, NamedTensors, load_model, packed_bits
from duologue.checkpoints.mimi_layouts import in_kyutai_layout
from duologue.checkpoints.tokenizer import SENTENCEPIECE_FILE, Tokenizer, open_tokenizer
from duologue.errors import DuologueError
from duologue.files import StrPath, replacing_folder
from duologue.models.moshi import RQTransformer
from duologue.models.tied import TIED, code_features, tied_audio_tables

BUNDLED_NANO = str(Path(__file__).parent.parent / "weights" / "nano")
NAMES = {
    "nano": BUNDLED_NANO,
    "moshi": "kyutai/moshiko-pytorch-bf16",
    "moshiko": "kyutai/moshiko-pytorch-bf16",
    "moshika": "kyutai/moshika-pytorch-bf16",
    "personaplex": "nvidia/personaplex-7b-v1",
    "hibiki": "kyutai/hibiki-1b-pytorch-bf16",
    "stt": "kyutai/stt-1b-en_fr",
    "tts": "kyutai/tts-1.6b-en_fr",
}
VOICES = "voices.tgz"
_MERGED = "consolidated.safetensors"


class KyutaiCheckpoint:
    """Files are fetched only when they are first needed."""

    def __init__(self, source: StrPath, base: StrPath | None = None) -> None:
        """`base` has whatever a fine-tuned model lacks, if that does not name it."""
        # A folder that merely shares a model's name, such as one for outputs, does not hide it.
        is_model = any(Path(source).glob("*.safetensors"))
        self.source = source if is_model else NAMES.get(str(source), source)
        self._base_source = base
        self._config_path = find_file(self.source, "config.json")
        table = read_json(self._config_path) if self._config_path else {}
        self.settings = parse_config(table, str(self._config_path))
        self.config = model_config(self.settings)

    @cached_property
    def _merged(self) -> Path | None:
        """Whole weights, as fine-tuning leaves them."""
        return find_file(self.source, _MERGED) if Path(self.source).is_dir() else None

    @cached_property
    def adapter(self) -> Path | None:
        s = self.settings
        if self._merged or not (s.lora or s.lora_name):
            return None
        return model_file(self.source, s.lora_name or ADAPTER)

    @cached_property
    def base(self) -> KyutaiCheckpoint:
        facts = training_facts(self.adapter) if self.adapter and not self._base_source else {}
        source = self._base_source or facts.get("base", "moshi")  # moshi-finetune's default
        if facts and str(source).startswith("."):
            source = (Path(self.source).resolve() / source).resolve()
        if facts and isinstance(source, Path) and not source.is_dir():
            raise DuologueError(f"{self.source} adapts {source}, which is gone. Give --base.")
        base = KyutaiCheckpoint(source)
        if facts and weights_check(base.weights) != facts["check"]:
            raise DuologueError(
                f"{source} has changed since {self.source} was trained on it. "
                "Name the weights to use with --base."
            )
        if base.adapter:
            raise DuologueError(f"{source} is an adapter too. Merge it with `duologue export`.")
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
        return model_file(self.base.source if self._merged or self.adapter else self.source, name)

    @cached_property
    def weights(self) -> Path:
        s = self.settings
        name = s.moshi_name or ("model.q8.safetensors" if s.quantize else WEIGHTS)
        if not self.adapter:
            return self._merged or model_file(self.source, name)
        path = find_file(self.source, name) or self.base.weights
        if packed_bits(path):
            raise DuologueError(
                f"{path} is quantized, so {self.adapter} cannot be merged into it. "
                "Give the original as the base, and quantize the result."
            )
        return path

    @property
    def codec_source(self) -> StrPath:
        """Every published model brings the same Mimi; a folder may leave it out."""
        if self.settings.own_codec:
            find_file(self.source, f"{CODEC_FOLDER}/config.json")  # fetches it, if there is one
            return self.file(f"{CODEC_FOLDER}/{WEIGHTS}").parent
        name = self.settings.mimi_name
        return self.file(name) if name else find_file(self.source, MIMI) or mimi.PUBLISHED

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = open_tokenizer(
            path := self.file(self.settings.tokenizer_name or SENTENCEPIECE_FILE)
        )
        if len(tokenizer) != self.settings.text_card:
            raise DuologueError(
                f"{path} has {len(tokenizer)} pieces; the model has {self.settings.text_card}."
            )
        return tokenizer

    @property
    def is_tied(self) -> bool:
        """Whether its audio tables are stored as projections of the codec's codebooks."""
        return not self.adapter and any(name.endswith(TIED) for name in TensorFiles(self.weights))

    @cached_property
    def _features(self) -> dict[str, Tensor]:
        codebooks = max(self.settings.spoken_codebooks, self.settings.heard_codebooks)
        codec = mimi.load_mimi(self.codec_source, codebooks=codebooks, bits=16)
        features = code_features(codec.codebook_vectors())
        return {name: features[k] for name, k in tied_audio_tables(self.config, codebooks).items()}

    def tensors(self, *, keep_tied: bool = False) -> NamedTensors:
        if self.settings.packed_bits:
            raise DuologueError(f"{self.source} is already quantized. Use the original.")
        features_of = None if keep_tied and self.is_tied else lambda name: self._features[name]
        return read_tensors(self.settings, self.config, self.weights, self.adapter, features_of)

    def load(self, *, bits: int | None, device: Device = "cpu") -> RQTransformer:
        files = [path for path in (self.weights, self.adapter, self._config_path) if path]
        return load_model(
            lambda: RQTransformer(self.config), self.tensors, files, bits=bits, device=device
        )

    def export(
        self,
        folder: Path,
        dtype: torch.dtype = torch.bfloat16,
        *,
        keep_tied: bool = False,
        keep_user_heads: bool = False,
    ) -> None:
        """One self-contained folder of plain weights, with any adapter merged.

        Upstream would generate every stream that has a head, so the user's heads are left out.
        """
        s = self.settings
        if s.model_type == "moshi" and not keep_user_heads:
            s = with_depth_steps(s, s.spoken_codebooks)
        with replacing_folder(folder) as scratch:
            self._write_companions(scratch, s, small=keep_tied)
            tensors = self.tensors(keep_tied=keep_tied)
            write_weights(scratch / WEIGHTS, model_config(s), tensors, dtype)

    def write_companions(self, folder: Path, bits: int) -> None:
        """Everything that goes beside a packed model.safetensors."""
        self._write_companions(folder, self.settings, bits)

    def _write_companions(
        self, folder: Path, s: KyutaiConfig, bits: int | None = None, small: bool = False
    ) -> None:
        """A `small` folder leaves the published Mimi to the hub."""
        brings_codec = not small or self.codec_source != mimi.PUBLISHED
        (folder / self.tokenizer.file_name).write_bytes(self.tokenizer.to_bytes())
        if s.own_codec or Path(self.codec_source).is_file():
            copy_codec(self.codec_source, folder)
        elif brings_codec:
            tensors = in_kyutai_layout(TensorFiles(model_folder(self.codec_source)))
            safetensors.torch.save_file(tensors, folder / MIMI)
        if s.model_type == "personaplex":
            with contextlib.suppress(DuologueError):  # it works without packaged voices
                shutil.copyfile(self.file(VOICES), folder / VOICES)
        whole = dataclasses.replace(
            s, moshi_name=WEIGHTS, mimi_name=MIMI if brings_codec and not s.own_codec else None,
            packed_bits=bits, tokenizer_name=self.tokenizer.file_name,
            quantize=False, lora=False, lora_name=None,
        )  # fmt: skip
        (folder / "config.json").write_text(config_json(whole))
