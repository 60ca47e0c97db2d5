"""The loop's task for the Moshi family."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parametrize

from duologue.audio import FRAME_SAMPLES, FRAME_SECONDS
from duologue.checkpoints.kyutai import KyutaiCheckpoint
from duologue.checkpoints.kyutai_config import KyutaiConfig, model_config
from duologue.data.corpus import Window
from duologue.errors import DuologueError
from duologue.models.moshi import RQTransformer
from duologue.runtime.codec import load_codec
from duologue.runtime.generator import Generator, Step
from duologue.runtime.sampling import Sampling
from duologue.settings import SettingError
from duologue.streams import ABSENT, SAMPLE, Layout
from duologue.train.dialogue.batches import Sequences, collate, text_delay_frames
from duologue.train.dialogue.data import Corpus
from duologue.train.dialogue.fused import fuse_
from duologue.train.dialogue.hearing import collate_stretches, hearing_loss, middle_states
from duologue.train.dialogue.losses import prose_loss, stream_losses
from duologue.train.dialogue.recipe import DialogueRecipe
from duologue.train.dialogue.run_folder import RunFolder
from duologue.train.dialogue.shape import with_streams
from duologue.train.dialogue.start import (
    adapted_model,
    find_start,
    named_tokenizer,
    new_tokenizer,
    whole_model,
)
from duologue.train.schedule import is_within
from duologue.train.task import Batch, Task, step_rng

_TEXT_TABLES = ("embeddings.0", "head")


def _base_of(start: KyutaiCheckpoint | None, s: KyutaiConfig, resumes: bool) -> KyutaiCheckpoint:
    if start is None:
        raise SettingError("lora.rank", "needs --start-from with a model of the Moshi family.")
    if start.adapter and not resumes:
        raise DuologueError(f"{start.source} is an adapter. Merge it first: `duologue export`.")
    base = start.base if start.adapter else start
    if any(getattr(base.settings, k) != getattr(s, k) for k in ("n_q", "dep_q", "card")):
        raise SettingError("lora.rank", f"cannot give {base.source} other streams. Set it to 0.")
    return base


class DialogueTask(Task):
    def __init__(
        self, recipe: DialogueRecipe, corpus: Corpus, start_from: str | None, resumes: bool = False
    ) -> None:
        """A run that `resumes` starts from its own folder, and keeps its tokenizer."""
        self._recipe = recipe
        start = find_start(recipe, start_from)
        s = with_streams(start.settings, recipe)
        k = max(s.spoken_codebooks, s.heard_codebooks)
        # A model keeps its codec, and with it a decoder that was tuned after the data was made.
        kept = start.checkpoint if resumes or not recipe.new_codec else None
        codec = str(kept.codec_source if kept else corpus.codec)
        self._codec = load_codec(codec, codebooks=k)
        two_sides = recipe.user == "required" or s.tts_config.get("channels") == 2
        corpus.check_recordings(k, two_sides, self._codec.model.fingerprint())
        if start.tokenizer and (resumes or not recipe.tokenizer):
            tokenizer = start.tokenizer
        elif recipe.tokenizer and recipe.tokenizer != "new":
            tokenizer = named_tokenizer(recipe.tokenizer)
        else:
            tokenizer = new_tokenizer(corpus.texts(), recipe.vocabulary)
        if recipe.inner_monologue:
            corpus.check_tokenizer(tokenizer)
        s = replace(s, text_card=len(tokenizer), card=self._codec.model.config.codebook_size)
        self.settings, config = s, model_config(s)

        silence = None
        if (delay := text_delay_frames(s)) > 0:
            silence = self._codec.encode(np.zeros(delay * FRAME_SAMPLES, np.float32)).T
        self.sequences = Sequences(recipe, s, tokenizer, silence)
        self._audio = corpus.windows("recordings", self.sequences.window_frames)
        self._text_bytes = math.ceil(corpus.bytes_per_token(tokenizer) * recipe.sequence_frames)
        self._text = corpus.windows("text", self._text_bytes)
        self._layout = Layout(config.streams)
        side = [recipe.semantic_weight, *[1.0] * (k - 1)]
        hears = self.sequences.two_sides and recipe.user_weight > 0
        self._weights = [*side, *[recipe.user_weight * w for w in side] * hears][: s.dep_q]
        shares = {"audio": 1 - recipe.text_share, "text": recipe.text_share}
        self.optimizers = [name for name, share in shares.items() if share]

        torch.manual_seed(recipe.seed)
        base = _base_of(start.checkpoint, s, resumes) if recipe.lora.rank else None
        self.saves_frozen = base is None
        if base:
            self.model = adapted_model(base, config, recipe)
        else:
            vectors = self._codec.model.codebook_vectors()
            self.model = whole_model(config, start, tokenizer, vectors, k)
        if recipe.independent_heads and self.model.depth:
            for table in self.model.depth.embeddings.parameters():
                table.requires_grad_(False).zero_()
        fuse_(self.model)
        self._folder = RunFolder(s, tokenizer, codec, recipe.lora, base)

    def due(self, step: int) -> Sequence[str]:
        before = self._recipe.text_steps_before
        return ["text" if before(step + 1) > before(step) else "audio"]

    def _windows(self, kind: str, number: int, validation: bool) -> list[Window]:
        """Those of the batch with this number among the batches of its kind."""
        recipe = self._recipe
        rows = (kind == "text" and recipe.text_batch_rows) or recipe.batch_rows
        windows = (self._text if kind == "text" else self._audio)[validation]
        return [windows[number * rows + row] for row in range(rows)]

    def _place(self, index: int) -> tuple[str, int]:
        """A training batch's kind, and its number among those."""
        step, part = divmod(index, self._recipe.batches_per_step)
        (kind,), texts = self.due(step), self._recipe.text_steps_before(step)
        return kind, (
            texts if kind == "text" else step - texts
        ) * self._recipe.batches_per_step + part

    def batch(self, index: int, validation: bool) -> Batch:
        """A validation batch has both kinds, so that the log shows what audio costs the text."""
        recipe, batch = self._recipe, {}
        kind, number = ("both", index) if validation else self._place(index)
        if kind != "audio" and self._text:
            windows = self._windows("text", number, validation)
            batch["prose"] = self.sequences.prose(windows, self._text_bytes)
        if kind != "text" and self._audio:
            rng = None if validation else step_rng(recipe, index, False)
            windows = self._windows("audio", number, validation)
            rows, heard = zip(*(self.sequences.row(w, rng) for w in windows), strict=True)
            batch |= collate(
                rows, self._layout, self._weights, recipe.padding_weight, recipe.depth_share, rng,
                recipe.eagerness,
            )  # fmt: skip
            if recipe.hearing_weight and self.sequences.two_sides:
                batch |= collate_stretches(heard, batch["inputs"].shape[1])
        return batch

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        losses = {}
        if "prose" in batch:
            losses["loss"] = losses["text_only"] = prose_loss(self.model, batch["prose"])
        if "inputs" in batch:
            with middle_states(self.model) as middle:
                losses |= stream_losses(self.model, batch, self.sequences.codebooks)
            if "heard" in batch:
                losses["hearing"] = hearing_loss(self.model, middle[0], batch)
                losses["loss"] = losses["loss"] + self._recipe.hearing_weight * losses["hearing"]
        return losses

    def weight(self, batch: Batch) -> float:
        return float(batch["frames"] if "frames" in batch else (batch["prose"] != ABSENT).sum())

    def origin(self, index: int) -> str:
        return ", ".join(dict.fromkeys(w.name for w in self._windows(*self._place(index), False)))

    def rate_factor(self, optimizer: str, name: str) -> float:
        is_table = any(is_within(name, table) for table in _TEXT_TABLES)
        if optimizer == "text":
            return float(is_table or is_within(name, "temporal"))
        slowed = is_table and self._recipe.text_share and ".norm." not in name
        return self._recipe.text_rate_factor if slowed else 1.0

    def is_hidden(self, name: str, parameter: Tensor) -> bool:
        is_table = "embeddings." in name or "head" in name
        return not is_table and super().is_hidden(name, parameter)

    def export(self, model: RQTransformer, folder: Path) -> None:
        self._folder.write(model, folder)

    def samples(self, model: RQTransformer) -> dict[str, np.ndarray]:
        """The model's side of a validation recording: it is given the user, or the text."""
        s, k, seconds = self.settings, self.sequences.codebooks, self._recipe.sample_seconds
        if not (self._audio and s.dep_q and seconds):
            return {}
        lag, device = -text_delay_frames(s), next(model.parameters()).device
        frames, _ = self.sequences.row(self._audio[True][0])
        frames = frames[: lag + round(seconds / FRAME_SECONDS)]
        forced = frames.copy()
        forced[lag:, (1 if lag else 0) : 1 + k] = SAMPLE
        generator, rng = Generator(model, steps=k), np.random.default_rng(0)
        state, made = generator.init_state(1), []
        text, audio = Sampling(temperature=0.7, top_k=25), Sampling(temperature=0.8, top_k=250)
        with parametrize.cached():
            for frame in torch.from_numpy(forced).to(device)[:, None]:
                uniform = torch.from_numpy(rng.random(frame.shape, np.float32)).to(device)
                step, state = generator.step(Step(frame, uniform, text, audio), state)
                made.append(step.frame[0, 1 : 1 + k].cpu().numpy())
        codes = np.array(made)[lag + max(s.delays) :].T
        return {"model": self._codec.decode(codes)} if codes.size else {}
