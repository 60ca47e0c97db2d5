"""A picture of one training sequence: every stream, with its delay."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from duologue.audio import FRAME_SECONDS
from duologue.checkpoints.kyutai_config import model_config
from duologue.data.shards import unpack_text
from duologue.errors import DuologueError
from duologue.files import replacing
from duologue.streams import ABSENT, PAD, Layout
from duologue.train.dialogue.batches import Sequences
from duologue.train.dialogue.data import Corpus
from duologue.train.dialogue.recipe import DialogueRecipe
from duologue.train.dialogue.shape import new_settings, with_streams
from duologue.train.dialogue.start import named_tokenizer, new_tokenizer

_MOST_FRAMES = 125
_SPECIAL = ("EPAD", "BOS", "EOS", "·")


def draw_streams(
    path: Path, recipe: DialogueRecipe, corpus: Corpus, tokenizer_source: str | None, sample: int
) -> None:
    if (form := path.suffix.lower()[1:]) not in ("png", "svg", "pdf"):
        raise DuologueError(f"Give {path} the extension .png, .svg or .pdf.")
    settings = with_streams(new_settings(recipe.model), recipe)
    corpus.check_recordings(recipe.model.codebooks, False)
    if tokenizer_source:
        tokenizer = named_tokenizer(tokenizer_source)
    else:
        tokenizer = new_tokenizer(corpus.texts(), recipe.vocabulary)
    sequences = Sequences(recipe, settings, tokenizer)
    window = corpus.windows("recordings", sequences.window_frames)[0][sample]
    frames = torch.from_numpy(sequences.row(window)[0][None, :_MOST_FRAMES])
    tokens = Layout(model_config(settings).streams).training_pair(frames)[1][0].T.numpy()

    figure = Figure(figsize=(2.5 + 0.13 * tokens.shape[1], 5), layout="constrained")
    text, audio = figure.subplots(2, sharex=True, height_ratios=[1, 4])
    seconds, k = tokens.shape[1] * FRAME_SECONDS, sequences.codebooks
    for frame, token in enumerate(tokens[0].tolist()):
        label = (
            "" if token == ABSENT else _SPECIAL[token] if token <= PAD else tokenizer.piece(token)
        )
        text.text(
            (frame + 0.5) * FRAME_SECONDS, 0.05, label.replace("Ġ", "▁"), rotation=90, size=8,
            ha="center", color="black" if token > PAD else "grey", parse_math=False,
        )  # fmt: skip
    text.set_title(unpack_text(window.record["name"]), parse_math=False)
    text.set_yticks([0.5], ["text"])
    codes = np.ma.masked_equal(tokens[1:], ABSENT)
    image = audio.imshow(
        codes, aspect="auto", interpolation="none", extent=(0, seconds, len(codes), 0), vmin=0
    )
    sides = ("audio",) if len(codes) == k else ("model", "user")
    names = [f"{side} {f'acoustic {i}' if i else 'semantic'}" for side in sides for i in range(k)]
    audio.set_yticks(np.arange(len(codes)) + 0.5, names, size=8)
    audio.set_xlabel("seconds")
    figure.colorbar(image, label="code; white is absent", pad=0.01)
    with replacing(path) as scratch:
        figure.savefig(scratch, format=form, dpi=110)
