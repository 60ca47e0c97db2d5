"""What a run begins with: random weights, a Llama-family model, or one of the Moshi family."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from duologue.checkpoints import llama
from duologue.checkpoints.hub import TensorFiles, model_file, read_json
from duologue.checkpoints.kyutai import KyutaiCheckpoint
from duologue.checkpoints.kyutai_config import KyutaiConfig
from duologue.checkpoints.loading import NamedTensors, assign, packed_bits, skeleton
from duologue.checkpoints.tokenizer import (
    SPECIAL_IDS,
    SentencePiece,
    Tokenizer,
    learn_tokenizer,
    open_tokenizer,
)
from duologue.errors import DuologueError
from duologue.models.moshi import RQConfig, RQTransformer
from duologue.models.tied import TIED, TORCH_TIED, tie_, tied_audio_tables
from duologue.runtime.loaders import is_llama
from duologue.settings import SettingError
from duologue.streams import PAD
from duologue.train.dialogue.lora import adapt_
from duologue.train.dialogue.recipe import DialogueRecipe
from duologue.train.dialogue.shape import new_settings

_TEXT_TABLES = ("embeddings.0.weight", "head.weight", "depth.embeddings.0.weight")
_logger = logging.getLogger(__name__)


class Start(NamedTuple):
    settings: KyutaiConfig
    tied: bool  # its audio tables, to the codec's codebooks
    plain_heads: bool  # even so
    tokenizer: Tokenizer | None = None
    tensors: Callable[[], NamedTensors] = lambda: iter(())
    checkpoint: KyutaiCheckpoint | None = None


def _from_llama(recipe: DialogueRecipe, source: str) -> Start:
    folder = llama.chat_folder(source)
    backbone, files = llama.read_config(folder).temporal, TensorFiles(folder)
    if packed_bits(files.paths[0]):
        raise DuologueError(f"{source} is quantized, and cannot be trained. Use the original.")
    tokenizer = open_tokenizer(folder / "tokenizer.json")
    opening = read_json(folder / "config.json").get("bos_token_id") or 0

    def tensors() -> NamedTensors:
        for name, tensor in llama.read_tensors(files, backbone):
            if name in _TEXT_TABLES:  # the special ids come first, and the initial token last
                words = tensor[: len(tokenizer) - SPECIAL_IDS].float()
                initial = words[[opening] * (name != "head.weight")]
                tensor = torch.cat([words.mean(0).expand(SPECIAL_IDS, -1), words, initial])
            yield name, tensor

    sizes = recipe.model
    return Start(new_settings(sizes, backbone), sizes.tied, sizes.plain_heads, tokenizer, tensors)


def find_start(recipe: DialogueRecipe, source: str | None) -> Start:
    if source is None:
        if recipe.needs_start:
            raise SettingError("needs_start", "is true. Give --start-from with a trained model.")
        sizes = recipe.model
        return Start(new_settings(sizes), sizes.tied, sizes.plain_heads)
    if is_llama(source):
        return _from_llama(recipe, source)
    checkpoint = KyutaiCheckpoint(source)
    c = checkpoint.config
    if (
        c.conditions
        or c.paired_text
        or c.first_outputs
        or checkpoint.settings.model_type == "hibiki"
    ):
        raise DuologueError(
            f"{source} takes conditions or a second text stream, which training does not make. "
            "Start from a dialogue or speech-to-text model."
        )
    if checkpoint.settings.packed_bits:
        raise DuologueError(f"{source} is quantized, and cannot be trained. Use the original.")
    tied = checkpoint.is_tied and not recipe.lora.rank
    plain_heads = tied and "linears.0.weight" in TensorFiles(checkpoint.weights)

    def tensors() -> NamedTensors:
        return checkpoint.tensors(keep_tied=tied)

    return Start(checkpoint.settings, tied, plain_heads, checkpoint.tokenizer, tensors, checkpoint)


def named_tokenizer(source: str) -> Tokenizer:
    """From its file, or from a model of either family."""
    if Path(source).is_file():
        tokenizer = open_tokenizer(Path(source))
    elif is_llama(source):
        tokenizer = open_tokenizer(model_file(source, "tokenizer.json"))
    else:
        return KyutaiCheckpoint(source).tokenizer
    if isinstance(tokenizer, SentencePiece) and not tokenizer.has_special_ids:
        raise DuologueError(
            f"{source} must be trained with unk_id=0, bos_id=1, eos_id=2, pad_id=3."
        )
    return tokenizer


def new_tokenizer(texts: Iterator[str], most_pieces: int) -> Tokenizer:
    if not (lines := [text for text in texts if text.strip()]):
        _logger.warning("The data has no words, so the text stream will hold only padding.")
    return learn_tokenizer(lines or ["a"], most_pieces)


def _respelt(table: Tensor, old: Tokenizer, new: Tokenizer) -> Tensor:
    """Each new piece begins as the mean of the old pieces that spell it."""
    bags = [[token] for token in range(SPECIAL_IDS)]
    bags += (old.encode(new.decode([t]).strip()) or [PAD] for t in range(SPECIAL_IDS, len(new)))
    offsets = torch.tensor([0, *map(len, bags[:-1])]).cumsum(0)
    rows = F.embedding_bag(torch.tensor([t for bag in bags for t in bag]), table.float(), offsets)
    return torch.cat([rows, table[len(old) :].float()])


@torch.no_grad()
def whole_model(
    config: RQConfig, start: Start, tokenizer: Tokenizer, vectors: Tensor, codebooks: int
) -> RQTransformer:
    """It takes every tensor of the start that it has a place for; the others are new."""
    model = RQTransformer(config)
    if start.tied:
        tie_(model, vectors, tied_audio_tables(config, codebooks, heads=not start.plain_heads))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding):
            table = parameters.get(name + TORCH_TIED, module.weight)
            table.normal_(0, 3 * table.shape[1] ** -0.5)
            stream = name.removeprefix("embeddings.")
            # A stream that the start has never heard must not disturb it, nor one that no
            # recording has.
            if stream.isdecimal() and int(stream) > (0 if start.tokenizer else codebooks):
                table.zero_()
    for name, tensor in start.tensors():
        if name in _TEXT_TABLES and start.tokenizer and start.tokenizer is not tokenizer:
            tensor = _respelt(tensor, start.tokenizer, tokenizer)
        if (target := parameters.get(name.replace(TIED, TORCH_TIED))) is None:
            continue
        if target.shape != tensor.shape:
            raise DuologueError(
                f"In the starting model, {name} has shape {list(tensor.shape)}; its configuration, "
                f"tokenizer and the data's codec call for {list(target.shape)}."
            )
        target.copy_(tensor)
    return model


def adapted_model(
    base: KyutaiCheckpoint, config: RQConfig, recipe: DialogueRecipe
) -> RQTransformer:
    """Under bfloat16 the frozen matrices stay as small as they were stored."""
    model = skeleton(lambda: RQTransformer(config))
    frozen = {}
    for name, tensor in base.tensors():
        narrow = recipe.bfloat16 and tensor.dtype == torch.bfloat16 and tensor.ndim == 2
        frozen[name] = tensor.to(torch.bfloat16 if narrow else torch.float32, copy=True)
    assign(model, frozen)
    adapt_(model, recipe.lora)
    return model
