"""The loaders that serve more than one kind of model. Each kind is imported only when asked for."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from duologue.checkpoints.hub import find_file, read_json
from duologue.checkpoints.kyutai import NAMES, KyutaiCheckpoint
from duologue.checkpoints.loading import Device
from duologue.errors import DuologueError
from duologue.files import StrPath
from duologue.runtime.duet import Duet
from duologue.runtime.lm import LanguageModel
from duologue.runtime.moshi import Moshi, check_promptable
from duologue.runtime.recognizer import DEFAULT_RECOGNIZER, Recognizer
from duologue.runtime.stt import StreamingRecognizer
from duologue.runtime.tts import StreamingVoice

if TYPE_CHECKING:
    from duologue.runtime.compact import Compact
    from duologue.runtime.voice import Voice

_USES = {"stt": "transcribe", "tts": "speak"}


def is_kyutai(source: StrPath) -> bool:
    if source in NAMES:
        return True
    config = find_file(source, "config.json")
    return bool(config and "architectures" not in read_json(config))


def is_llama(source: StrPath) -> bool:
    """Rather than of the Moshi family, whose 7B models have no configuration."""
    return not is_kyutai(source) and bool(find_file(source, "config.json"))


def _use(checkpoint: KyutaiCheckpoint) -> str:
    return _USES.get(checkpoint.settings.model_type, "talk")


def use_of(source: StrPath, base: StrPath | None = None) -> str:
    """The command that `compact` or a model of the Moshi family is for."""
    return "talk" if source == "compact" else _use(KyutaiCheckpoint(source, base))


def _checkpoint(source: StrPath, use: str, base: StrPath | None = None) -> KyutaiCheckpoint:
    checkpoint = KyutaiCheckpoint(source, base)
    if (meant := _use(checkpoint)) != use:
        raise DuologueError(f"{source} is a model for `{meant}`, not for `{use}`.")
    return checkpoint


def _language_model(
    checkpoint: KyutaiCheckpoint, device: Device, bits: int | None
) -> LanguageModel:
    lm = LanguageModel(checkpoint, device, bits, None)
    _ = checkpoint.tokenizer, lm.codec  # whatever is missing shows now, and not in mid-call
    return lm


def _is_model(voice: StrPath) -> bool:
    """Rather than a speaker's name or a recording."""
    path = Path(voice)
    if path.is_file():
        return path.suffix.lower() == ".safetensors"
    return voice == "voice" or any(path.glob("*.safetensors")) or len(path.parts) > 1


def load(
    source: StrPath = "compact",
    *,
    device: Device = "cpu",
    bits: int | None = None,
    system_prompt: str | None = None,
    voice: StrPath | None = None,
    base: StrPath | None = None,
    llm: StrPath | None = None,
    llm_name: str | None = None,
    recognizer: StrPath | None = None,
) -> Compact | Moshi:
    """A dialogue model: "compact", or a name, folder or hub id of the Moshi family.

    `llm` is a hub id, a folder or an OpenAI-compatible URL, where `llm_name` picks the model.
    `base` is what a Moshi adapter was trained on. For compact, `voice` is one of the bundled
    voice's names, a recording to take the timbre from, or a trained voice's folder or hub id.
    """
    if source != "compact":
        if llm or llm_name or recognizer:
            raise DuologueError(
                f"{source} has no chat model or recognizer to replace; compact has."
            )
        checkpoint = _checkpoint(source, "talk", base)
        check_promptable(checkpoint, system_prompt, voice)
        return Moshi(_language_model(checkpoint, device, bits), system_prompt, voice)

    from duologue.runtime import compact
    from duologue.runtime.voice import load_lslm_voice

    chat_bits, bits = bits, 8 if bits is None else bits
    speaker = None
    if voice and not _is_model(voice):
        voice, speaker = None, voice
    speaking = load_lslm_voice(voice or "voice", voice=speaker, device=device, bits=max(bits, 16))
    return compact.Compact(
        chat=compact.load_chat(llm or compact.CHAT_MODEL, llm_name, device, chat_bits),
        recognizer=load_recognizer(recognizer or compact.RECOGNIZER, device=device, bits=bits),
        voice=speaking,
        system_prompt=compact.SYSTEM_PROMPT if system_prompt is None else system_prompt,
    )


def load_recognizer(
    source: StrPath = DEFAULT_RECOGNIZER,
    *,
    language: str | None = None,
    base: StrPath | None = None,
    device: Device = "cpu",
    bits: int | None = None,
) -> Recognizer | StreamingRecognizer:
    """Whisper, or a Kyutai STT model. `language`, a code such as "en", is for Whisper."""
    if not is_kyutai(source):
        return Recognizer(source, language, device, 8 if bits is None else bits)
    if language:
        raise DuologueError(f"{source} always detects the language. Leave the setting out.")
    return StreamingRecognizer(
        _language_model(_checkpoint(source, "transcribe", base), device, bits)
    )


def load_voice(
    source: StrPath = "voice",
    *,
    voice: StrPath | Sequence[StrPath] | None = None,
    base: StrPath | None = None,
    device: Device = "cpu",
    bits: int | None = None,
) -> Voice | StreamingVoice:
    """The bundled voice, one that you trained, or a Kyutai TTS model.

    `voice` is a speaker's name or a recording. Only Kyutai's models take several.
    """
    voices = [voice] if isinstance(voice, str | os.PathLike) else voice or []
    if source != "voice" and is_kyutai(source):
        lm = _language_model(_checkpoint(source, "speak", base), device, bits)
        return (Duet if lm.settings.heard_codebooks else StreamingVoice)(lm, voices)
    if len(voices) > 1:
        raise DuologueError(f"{source} takes one voice, not {len(voices)}.")

    from duologue.runtime.voice import load_lslm_voice

    bits = 16 if bits is None else bits
    return load_lslm_voice(source, voice=next(iter(voices), None), device=device, bits=bits)
