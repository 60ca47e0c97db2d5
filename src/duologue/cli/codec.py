"""`duologue encode` and `duologue decode`"""

import argparse
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from duologue.cli.options import Commands, add_precision, check_distinct, command
from duologue.errors import DuologueError


def add_commands(commands: Commands) -> None:
    encode = command(commands, "encode", _encode, "Turn audio into Mimi codes (.mimi files).")
    encode.add_argument("--codebooks", type=int, default=8, help="1 to 32 (default: 8)")
    decode = command(commands, "decode", _decode, "Turn .mimi files into WAV audio.")
    for parser in (encode, decode):
        parser.add_argument(
            "inputs", nargs="+", type=Path, metavar="INPUT", help="files or folders"
        )
        parser.add_argument(
            "--output", type=Path, help="a file or folder (default: beside each input)"
        )
        parser.add_argument("--model", default="kyutai/mimi", help="a hub id or folder")
        add_precision(parser, 16)


def _targets(
    options: argparse.Namespace, find: Callable[[Path], list[Path]], suffix: str
) -> dict[Path, Path]:
    """Each input file's output. A folder's layout is kept, and no two inputs share an output."""
    output: Path | None = options.output
    relative: dict[Path, Path] = {}
    for given in options.inputs:
        if not given.exists():
            raise DuologueError(f"{given} does not exist.")
        found = find(given) if given.is_dir() else [given]
        if not found:
            raise DuologueError(f"{given} holds no files to convert.")
        relative |= {p: p.relative_to(given if given.is_dir() else given.parent) for p in found}
    one_file = len(options.inputs) == 1 and not options.inputs[0].is_dir()
    if output and one_file and output.suffix and not output.is_dir():
        targets = {options.inputs[0]: output}
    else:
        targets = {
            p: (output / name if output else p).with_suffix(suffix) for p, name in relative.items()
        }
    counts = Counter(str(target).casefold() for target in targets.values())
    for source, target in targets.items():
        check_distinct(target, source)
        if counts[str(target).casefold()] > 1:
            raise DuologueError(
                f"{source} and another input would both become {target}. Rename one."
            )
        # A WAV file that was not named outright may be the recording that the codes came from.
        if suffix == ".wav" and target != output and target.exists():
            raise DuologueError(f"{target} already exists. Choose another place with --output.")
    return targets


def _encode(options: argparse.Namespace) -> int:
    from duologue.audio.io import find_audio, stream_audio
    from duologue.cli.batch import Counted, each_file
    from duologue.runtime import codes
    from duologue.runtime.codec import load_codec

    targets = _targets(options, find_audio, codes.SUFFIX)
    codec = load_codec(
        options.model, codebooks=options.codebooks, device=options.device, bits=options.bits
    )

    def encode(path: Path, counted: Counted) -> None:
        codes.write_codes(targets[path], codes.encode_blocks(codec, counted(stream_audio(path))))

    return each_file(list(targets), encode)


def _decode(options: argparse.Namespace) -> int:
    from functools import cache

    from duologue.audio.io import wav_writer
    from duologue.cli.batch import Counted, each_file
    from duologue.runtime import codes
    from duologue.runtime.codec import Codec, load_codec

    targets = _targets(options, lambda folder: sorted(folder.rglob(f"[!.]*{codes.SUFFIX}")), ".wav")

    @cache
    def codec(codebooks: int) -> Codec:
        return load_codec(
            options.model, codebooks=codebooks, device=options.device, bits=options.bits
        )

    def decode(path: Path, counted: Counted) -> None:
        encoded = codes.read_codes(path)
        with wav_writer(targets[path]) as append:
            for block in counted(
                codes.decode_blocks(codec(8 if len(encoded.codes) <= 8 else 32), encoded)
            ):
                append(block)

    return each_file(list(targets), decode)
