"""`duologue train`"""

import argparse
from dataclasses import replace
from pathlib import Path

from duologue.cli.options import Commands, add_device, command, positive


def add_commands(commands: Commands) -> None:
    parser = command(commands, "train", _train, "Train a model. The same command again resumes.")
    parser.add_argument("recipe", help="listener, voice, voice-listening, or a TOML file")
    parser.add_argument("--data", type=Path, required=True, help="the corpus folder")
    parser.add_argument("--output", type=Path, required=True, help="the run's folder")
    parser.add_argument("--steps", type=positive, help="instead of the recipe's")
    parser.add_argument("--start-from", metavar="MODEL", help="begin with this model's weights")
    parser.add_argument("--listener", metavar="MODEL", help="the encoder that a voice listens with")
    add_device(parser)


def _train(options: argparse.Namespace) -> None:
    from duologue.checkpoints.loading import check_device
    from duologue.checkpoints.own import FILE
    from duologue.train.listener import ListenerTask
    from duologue.train.loop import Task, read_state, train
    from duologue.train.recipe import load_recipe
    from duologue.train.voice import VoiceTask

    recipe = load_recipe(options.recipe)
    recipe = replace(recipe, steps=options.steps or recipe.steps)
    check_device(options.device)
    # This refuses a wrong folder before the data is loaded. A run keeps the model that it began.
    resumes = read_state(options.output, recipe) and (options.output / FILE).exists()
    start_from = str(options.output.resolve()) if resumes else options.start_from
    task: Task
    if recipe.task == "listener":
        task = ListenerTask(recipe, options.data, start_from)
    else:
        task = VoiceTask(recipe, options.data, start_from, options.listener)
    train(task, recipe, options.output, options.device)
