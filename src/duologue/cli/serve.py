"""`duologue serve`"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from duologue.cli.allocator import keep_freed_memory, share_freed_memory
from duologue.cli.models import add_model_options, load_from_options
from duologue.cli.options import Commands, command, positive
from duologue.errors import DuologueError
from duologue.serve.settings import KEY_VARIABLE, Settings

if TYPE_CHECKING:
    from duologue.serve.service import Models


def add_port(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=Settings.port, help="(default: %(default)s)")


def add_commands(commands: Commands) -> None:
    parser = command(commands, "serve", _serve, "Serve the page and the protocols to many callers.")
    add = parser.add_argument
    add("--host", default=Settings.host, help=f"any but loopback needs a key in {KEY_VARIABLE}")
    add_port(parser)
    add("--callers", type=positive, metavar="N", help="at once (default: 4; 1 for 7B on a CPU)")
    add("--allow-origin", action="append", default=[], metavar="URL", help="a site that may call")
    add("--tls-cert", type=Path, metavar="PEM", help="serve https and wss")
    add("--tls-key", type=Path, metavar="PEM")
    for name, meaning in (("idle", "before a silent client goes"), ("drain", "after SIGTERM")):
        default, summary = getattr(Settings, f"{name}_seconds"), f"{meaning} (default: %(default)s)"
        add(f"--{name}-seconds", type=positive, default=default, metavar="S", help=summary)
    add("--record", type=Path, metavar="FOLDER", help="save every call's audio and words")
    add("--stt", metavar="MODEL", help="a recogniser for the transcription endpoints")
    add("--tts", metavar="MODEL", help="a voice for the speech endpoints")
    add("--tts-voice", metavar="VOICE", help="what --voice is to `speak`, for --tts")
    add_model_options(parser)
    parser.set_defaults(seed=None)


def _models(options: argparse.Namespace, stt: str | None, tts: str | None) -> Models:
    from duologue.runtime.compact import Compact
    from duologue.runtime.loaders import load_recognizer, load_voice, use_of
    from duologue.runtime.tts import StreamingVoice
    from duologue.serve.service import Models

    source, precision = options.model, {"device": options.device, "bits": options.bits}
    use = use_of(source, options.base)
    parts: dict[str, Any] = {}
    if use == "transcribe":
        parts["recognizer"] = load_recognizer(source, base=options.base, **precision)
    elif use == "speak":
        parts["voice"] = load_voice(source, voice=options.voice, base=options.base, **precision)
    else:
        model = parts["dialogue"] = load_from_options(options)
        if isinstance(model, Compact):
            parts |= {"recognizer": model.recognizer, "voice": model.voice}
    if stt:
        parts["recognizer"] = load_recognizer(stt, **precision)
    if tts:
        parts["voice"] = load_voice(tts, voice=options.tts_voice, **precision)
    if isinstance(voice := parts.get("voice"), StreamingVoice) and voice.voices:
        voice.session().close()  # a voice that cannot be read is named now, and to the operator
    # Callers see this name, so it does not say where a folder lies.
    return Models(Path(source).resolve().name if Path(source).exists() else source, **parts)


def run_server(
    options: argparse.Namespace, settings: Settings, ready: Callable[[str], object]
) -> None:
    from duologue.serve.listening import bound, check_tls

    check_tls(settings)
    if settings.recordings:
        settings.recordings.mkdir(parents=True, exist_ok=True)
    with bound(settings) as socket:
        keep_freed_memory()
        share_freed_memory()
        from duologue.serve.server import serve
        from duologue.serve.service import Service

        models = _models(options, vars(options).get("stt"), vars(options).get("tts"))
        serve(Service(models, settings), socket, ready)


def _serve(options: argparse.Namespace) -> None:
    if options.tts_voice and not options.tts:
        raise DuologueError("--tts-voice needs --tts. For the model's own voice, give --voice.")
    settings = Settings(
        host=options.host,
        port=options.port,
        key=os.environ.get(KEY_VARIABLE) or None,
        origins=tuple(origin.lower().rstrip("/") for origin in options.allow_origin),
        callers=options.callers,
        idle_seconds=options.idle_seconds,
        drain_seconds=options.drain_seconds,
        certificate=options.tls_cert,
        private_key=options.tls_key,
        seed=options.seed,
        recordings=options.record,
    )
    run_server(options, settings, lambda url: print(f"Serving at {url}", flush=True))
