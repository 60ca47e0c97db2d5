"""`duologue prepare FOLDER`, and the other commands that make data for the Moshi family."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from duologue.cli.options import Commands, add_precision, add_seed, command, positive
from duologue.errors import DuologueError

if TYPE_CHECKING:
    from duologue.train.prepare.encoding import Encoder

_CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_USER_VOICES = ("piper:en_US-john-medium", "piper:en_GB-cori-high", "piper:en_US-ljspeech-medium")
_VOICE = "MODEL, MODEL#VOICE, piper:NAME, or 'command:PROGRAM {output}' with the text on stdin"


def add_kinds(prepare: argparse.ArgumentParser, kinds: Commands) -> None:
    summary = "Turn recordings into codes with timed words. `prepare FOLDER` is short for this."
    recordings = command(kinds, "recordings", _recordings, summary)
    add = recordings.add_argument
    add("folder", type=Path, help="recordings, or a moshi-finetune data set or manifest")
    add("--two-channels", action="store_true", help="skip and list what has no second side")
    add("--no-whisper", action="store_true", help="skip and list what has no timed transcript")
    add("--rttm", type=Path, help="one diarizer's file for all mono recordings")
    add("--main-speaker", metavar="NAME", help="of the diarizer's speakers (default: by chance)")

    calls = command(kinds, "conversations", _conversations, "Voice scripts as two-channel calls.")
    add = calls.add_argument
    add("scripts", type=Path, help="JSON Lines, each with a chat's `messages`")
    add("--model-voice", default="voice", metavar="VOICE", help=_VOICE)
    add(
        "--user-voice", action="append", metavar="VOICE", help="repeat it (default: three of Piper)"
    )
    add("--two-channel-tts", metavar="MODEL", help="a trained TTS that voices and times both sides")
    add("--style", type=Path, metavar="FILE.toml", help="timing, and the user's microphone")
    add("--noises", type=Path, metavar="FOLDER", help="(default: synthetic noises)")
    add("--backchannels", type=Path, metavar="FOLDER", help="recordings for the user's side")
    add("--takes", type=positive, default=1, help="performances of each script")
    add("--keep-audio", action="store_true", help="also as WAV and JSON, in OUTPUT/audio")
    add_seed(calls)
    for parser in (recordings, calls):
        add = parser.add_argument
        add("--codec", default="kyutai/mimi", help="a Mimi's hub id or folder")
        add("--codebooks", type=positive, default=8, help="(default: 8)")
        add("--recognizer", default="openai/whisper-base", help="for missing words or times")
        add("--language", help="a code such as en (default: detect it)")
        add_precision(parser, 16)

    text = command(kinds, "text", _text, "Gather plain text for text-only batches.")
    text.add_argument("source", type=Path, help="a UTF-8 file, or a folder of .txt files")
    for parser in (recordings, calls, text):
        add = parser.add_argument
        add("--output", type=Path, required=True, help="a folder for the shards")
        ranks, rank = os.environ.get("WORLD_SIZE", "1"), os.environ.get("RANK", "0")
        add("--ranks", type=positive, default=ranks, help="processes (default: torchrun's, or 1)")
        add("--rank", type=int, default=rank, help="which of them this is, from 0")

    scripts = command(kinds, "scripts", _scripts, "Have a chat model write scripts.")
    add = scripts.add_argument
    add("--count", type=positive, required=True, help="conversations that the file should hold")
    add("--output", type=Path, required=True, metavar="FILE.jsonl")
    add("--topics", type=Path, metavar="FILE", help="one a line (default: 25 common ones)")
    add("--llm", default=_CHAT_MODEL, help="a hub id, a folder or an OpenAI-compatible URL")
    add("--llm-name", metavar="NAME", help="the model to ask for at that URL")
    add_precision(scripts)
    add_seed(scripts)

    drawing = command(kinds, "drawing", _drawing, "Draw the streams of one training sequence.")
    add = drawing.add_argument
    add("shards", type=Path)
    add("--output", type=Path, required=True, metavar="OUT.png")
    add("--sample", type=positive, default=1, help="which sequence (default: 1)")
    add("--recipe", default="cpu-4", help="for the delays (default: cpu-4)")
    add("--tokenizer", metavar="MODEL", help="a file or a model (default: learn one)")
    _default_to(recordings, prepare, kinds)


def _default_to(
    recordings: argparse.ArgumentParser, prepare: argparse.ArgumentParser, kinds: Commands
) -> None:
    """argparse has no default subcommand. A folder may even bear the name of one."""
    parse = prepare.parse_known_args

    def parse_known_args(arguments: Sequence[str], namespace: Any) -> Any:
        first = arguments[0] if arguments else "-h"
        is_folder = Path(first).is_dir() and any(a.startswith("--output") for a in arguments)
        if first not in (*kinds.choices, "-h", "--help") or (
            is_folder and not recordings.parse_known_args(arguments)[1]
        ):
            arguments = ["recordings", *arguments]
        return parse(arguments, namespace)

    prepare.parse_known_args = parse_known_args  # type: ignore[method-assign, assignment]


def _encoder(options: argparse.Namespace) -> Encoder:
    from duologue.train.prepare.encoding import Encoder

    local_rank = os.environ.get("LOCAL_RANK")
    return Encoder(
        codec_source="kyutai/mimi" if options.codec == "mimi" else options.codec,
        codebooks=options.codebooks,
        recognizer_source=options.recognizer,
        language=options.language,
        device=f"cuda:{local_rank}" if options.device == "cuda" and local_rank else options.device,
        bits=options.bits,
    )


def _recordings(options: argparse.Namespace) -> int:
    from duologue.data.recordings import Rules
    from duologue.data.transcripts import read_rttm
    from duologue.train.prepare.recordings import prepare_recordings

    rules = Rules(
        two_channels=options.two_channels,
        whisper=not options.no_whisper,
        turns=read_rttm(options.rttm) if options.rttm else None,
        main_speaker=options.main_speaker,
    )
    return prepare_recordings(
        options.folder, options.output, rules, _encoder(options), options.rank, options.ranks
    )


def _conversations(options: argparse.Namespace) -> int:
    from duologue.train.prepare.conversations import Cast, prepare_conversations, read_style

    cast = Cast(
        model_voice=options.model_voice,
        user_voices=tuple(options.user_voice or _USER_VOICES),
        two_channel_tts=options.two_channel_tts,
        noises=options.noises,
        backchannels=options.backchannels,
    )
    chosen = {key: vars(options)[key] for key in ("takes", "seed", "keep_audio", "rank", "ranks")}
    style = read_style(options.style)
    return prepare_conversations(
        options.scripts, options.output, cast, style, _encoder(options), **chosen
    )


def _text(options: argparse.Namespace) -> int:
    from duologue.train.prepare.text import prepare_text

    return prepare_text(options.source, options.output, options.rank, options.ranks)


def _scripts(options: argparse.Namespace) -> None:
    from functools import partial

    from duologue.files import read_text
    from duologue.runtime.compact import load_chat
    from duologue.train.prepare.writer import TOPICS, write_scripts

    lines = read_text(options.topics).splitlines() if options.topics else TOPICS
    if not (topics := [line.strip() for line in lines if line.strip()]):
        raise DuologueError(f"{options.topics} holds no topics.")
    load = partial(load_chat, options.llm, options.llm_name, options.device, options.bits)
    write_scripts(options.output, load, options.count, topics, options.seed)


def _drawing(options: argparse.Namespace) -> None:
    from duologue.train.dialogue.data import Corpus
    from duologue.train.dialogue.drawing import draw_streams
    from duologue.train.recipe import load_recipe

    if load_recipe(options.recipe).task != "dialogue":
        raise DuologueError(f"{options.recipe} is not a dialogue recipe. Try cpu-4.")
    recipe = load_recipe(options.recipe, ["text_share=0", "validation_batches=0"])
    corpus = Corpus(recipe, options.shards)
    draw_streams(options.output, recipe, corpus, options.tokenizer, options.sample - 1)
