"""The chat model that supplies `compact`'s words: a Llama-family model on our own transformer."""

import math
import operator
import time
from collections.abc import Generator
from datetime import datetime
from itertools import takewhile
from pathlib import Path
from typing import NoReturn, Protocol, TypedDict

import jinja2
import jinja2.sandbox
import torch
from tokenizers.decoders import DecodeStream

from duologue.checkpoints.hub import read_json, read_tokenizer
from duologue.checkpoints.llama import chat_folder, load_llama, usual_bits
from duologue.checkpoints.loading import Device
from duologue.errors import DuologueError
from duologue.files import StrPath, read_text
from duologue.layers.linear import argmax
from duologue.runtime.inference import inference
from duologue.runtime.rows import leaves
from duologue.runtime.turnstile import THINKING

MAX_REPLY_TOKENS = 200  # about a minute of speech
_USUAL_TOKENS = 2560  # a full history of short turns, with its template
# Beside other callers: a reply's first phrase is due at once, and the rest ahead of its speech.
_URGENT_TOKENS, _TOKEN_SECONDS = 8, 0.08


class Message(TypedDict):
    role: str
    content: str


class Chat(Protocol):
    """One conversation with a chat model."""

    def prepare(self, messages: list[Message]) -> None:
        """Get ready for a prompt that will begin with these messages."""

    def reply(self, messages: list[Message]) -> Generator[str]:
        """The reply, in pieces. Closing the generator stops the work."""


class ChatModel(Protocol):
    def conversation(self) -> Chat: ...


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _template(folder: Path, settings: dict[str, object]) -> jinja2.Template:
    file = folder / "chat_template.jinja"
    source = read_text(file) if file.exists() else settings.get("chat_template")
    if not isinstance(source, str):
        raise DuologueError(f"{folder} has no chat template. Use the model's Instruct version.")
    # A template comes with the model, so it runs in the sandbox, as it does in `transformers`.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    tokens = {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    functions = {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    return environment.from_string(source, tokens | functions)


class LocalModel:
    def __init__(self, source: StrPath, *, device: Device = "cpu", bits: int | None = None) -> None:
        folder = chat_folder(source)
        bits = usual_bits(folder) if bits is None else bits
        self.model, self.device = load_llama(folder, bits=bits, device=device), device
        self.tokenizer = read_tokenizer(folder)
        self._template = _template(folder, read_json(folder / "tokenizer_config.json"))
        self.stops: set[int] = set()
        for path in (folder / "config.json", folder / "generation_config.json"):
            ids = read_json(path).get("eos_token_id") if path.exists() else None
            self.stops.update(ids if isinstance(ids, list) else [] if ids is None else [ids])

    def conversation(self) -> LocalChat:
        return LocalChat(self)

    def prompt(self, messages: list[Message]) -> list[int]:
        """Tokens that leave room for a reply. The oldest exchanges go if they must."""
        room = self.model.config.temporal.context - MAX_REPLY_TOKENS
        messages = list(messages)
        oldest = int(messages[0]["role"] == "system")
        while True:
            try:
                text = self._template.render(messages=messages, add_generation_prompt=True)
            except jinja2.TemplateError as error:
                raise DuologueError(f"The model's chat template failed: {error}") from error
            tokens = self.tokenizer.encode(text, add_special_tokens=False).ids
            if len(tokens) <= room:
                return tokens
            if len(messages) < oldest + 3:
                raise DuologueError(
                    f"The prompt has {len(tokens)} tokens, and the chat model has room for {room}. "
                    "Shorten the system prompt."
                )
            del messages[oldest : oldest + 2]


class LocalChat:
    """Greedy decoding. What a prompt shares with the last one is not computed again."""

    def __init__(self, local: LocalModel) -> None:
        self._local = local
        self._state = local.model.temporal.init_state(1)
        self._cached: list[int] = []
        # A ring's pages are mapped at first use. Taking now what a call will come to need means
        # that a server which admits a caller also has the memory to keep them.
        share = _USUAL_TOKENS / local.model.config.temporal.context
        for tensor in leaves(self._state.rings):
            tensor[:, :, : math.ceil(share * tensor.shape[2])].zero_()

    @inference
    def _read(self, tokens: list[int], start: int, end: int) -> int | None:
        """The next token, once the last of `tokens` has been read."""
        model, device = self._local.model, self._local.device
        # The ring never wraps here, so going back is only a matter of the position.
        state = self._state._replace(position=torch.tensor([start], device=device))
        z, _ = model(torch.tensor(tokens[start:end], device=device)[None, :, None], state)
        self._cached = tokens[:end]
        return int(argmax(model.head(z[:, -1:]))) if end >= len(tokens) else None

    def _next_token(self, tokens: list[int], due: float | None = None) -> int:
        """A long prompt takes many turns, so that it holds up no other caller's answer."""
        shared = sum(takewhile(bool, map(operator.eq, self._cached, tokens[:-1], strict=False)))
        chunk = self._local.model.config.temporal.chunk
        for start in range(shared, len(tokens), chunk):
            with THINKING.turn(due if start == shared else None):
                token = self._read(tokens, start, start + chunk)
        assert token is not None
        return token

    def prepare(self, messages: list[Message]) -> None:
        self._next_token(self._local.prompt([*messages, {"role": "user", "content": ""}]))

    def reply(self, messages: list[Message]) -> Generator[str]:
        tokens, decoder = self._local.prompt(messages), DecodeStream(skip_special_tokens=True)
        began = time.monotonic()
        for written in range(MAX_REPLY_TOKENS):
            due = began + max(0, written - _URGENT_TOKENS) * _TOKEN_SECONDS
            tokens.append(self._next_token(tokens, due))
            if tokens[-1] in self._local.stops:
                return
            yield decoder.step(self._local.tokenizer, tokens[-1]) or ""
