"""Recipes: TOML files that say what to train, and how."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from duologue.errors import DuologueError
from duologue.files import read_text
from duologue.models.listener import ListenerConfig
from duologue.models.lslm import VoiceConfig
from duologue.settings import from_table

_BUILT_IN = Path(__file__).parent / "recipes"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    task: Literal["voice", "listener"]
    steps: int
    batch_frames: int
    learning_rate: float
    warmup_steps: int = 100
    decay_share: float = 0.5  # the rate falls linearly to zero over this last share of the steps
    weight_decay: float = 0.05
    bfloat16: bool = True
    seed: int = 0
    save_every: int = 250  # steps; it validates then too
    listens: bool = False  # a voice learns IRQ, from a trained listener's frozen encoder
    interrupt_delay_seconds: float = 0.25
    voice: VoiceConfig = VoiceConfig()
    listener: ListenerConfig = ListenerConfig()

    def __post_init__(self) -> None:
        for name in ("steps", "batch_frames", "learning_rate", "save_every"):
            if not getattr(self, name) > 0:
                raise DuologueError(
                    f"The recipe's {name} is {getattr(self, name)}; it must be above 0."
                )

    def rate_factor(self, step: int) -> float:
        remaining = (self.steps - step) / max(1, self.decay_share * self.steps)
        return min(1, (step + 1) / max(1, self.warmup_steps), remaining)


def load_recipe(name: str) -> Recipe:
    """A built-in recipe's name, or a path."""
    built_in = {path.stem: path for path in sorted(_BUILT_IN.glob("*.toml"))}
    path = built_in.get(name, Path(name))
    if not path.is_file():
        raise DuologueError(
            f"{name} is neither a file nor one of the recipes {', '.join(built_in)}."
        )
    try:
        return from_table(Recipe, tomllib.loads(read_text(path)), str(path))
    except tomllib.TOMLDecodeError as error:
        raise DuologueError(f"{path} is not valid TOML: {error}.") from error
