"""`duologue train`"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from duologue.cli.allocator import keep_freed_memory
from duologue.cli.options import Commands, add_device, command, positive

if TYPE_CHECKING:
    from duologue.train.recipe import AnyRecipe

# A run does not resume with others:
_INPUTS = "data", "text", "validation", "start-from", "listener"


def add_commands(commands: Commands) -> None:
    parser = command(commands, "train", _train, "Train a model. The same command again resumes.")
    parser.add_argument("recipe", help="a built-in recipe's name, or a TOML file")
    parser.add_argument("--data", type=Path, required=True, help="the corpus folder")
    parser.add_argument("--output", type=Path, required=True, help="the run's folder")
    parser.add_argument("--steps", type=positive, help="instead of the recipe's")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="change one recipe key"
    )
    parser.add_argument("--start-from", metavar="MODEL", help="begin with this model's weights")
    parser.add_argument("--listener", metavar="MODEL", help="the encoder that a voice listens with")
    parser.add_argument("--text", type=Path, metavar="SHARDS", help="text, if --data has none")
    parser.add_argument("--validation", type=Path, metavar="SHARDS", help="a dialogue's own set")
    add_device(parser)


def _task(recipe: AnyRecipe, options: argparse.Namespace, resumes: bool) -> Any:
    # A run keeps the model that it began.
    if recipe.task == "dialogue":
        from duologue.train.dialogue.data import Corpus
        from duologue.train.dialogue.task import DialogueTask

        corpus = Corpus(recipe, options.data, options.text, options.validation)
        if resumes and (options.output / "config.json").exists():
            return DialogueTask(recipe, corpus, str(options.output.resolve()), resumes=True)
        return DialogueTask(recipe, corpus, options.start_from)
    from duologue.checkpoints.own import FILE

    began = resumes and (options.output / FILE).exists()
    start_from = str(options.output.resolve()) if began else options.start_from
    if recipe.task == "codec":
        from duologue.train.codec.task import CodecTask

        return CodecTask(recipe, options.data, start_from, options.device)
    if recipe.task == "listener":
        from duologue.train.listener import ListenerTask

        return ListenerTask(recipe, options.data, start_from)
    from duologue.train.voice import VoiceTask

    return VoiceTask(recipe, options.data, start_from, options.listener)


def _train(options: argparse.Namespace) -> None:
    from duologue.checkpoints.loading import check_device
    from duologue.train.loop import read_state, train
    from duologue.train.recipe import opened_recipe

    keep_freed_memory()
    changes = [*options.set, *([f"steps={options.steps}"] if options.steps else [])]
    with opened_recipe(options.recipe, changes) as recipe:
        check_device(options.device)
        given = {f"--{key}": getattr(options, key.replace("-", "_")) for key in _INPUTS}
        inputs = {
            option: str(Path(value).resolve() if Path(value).exists() else value)
            for option, value in given.items()
            if value
        }
        # This refuses a wrong folder before the data is loaded.
        resumes = read_state(options.output, recipe, inputs) is not None
        train(_task(recipe, options, resumes), recipe, options.output, options.device, inputs)
