"""A tuned model with a share of its earlier weights, and so of what tuning made it forget."""

import argparse
import shutil
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from duologue.checkpoints.kyutai_writing import WEIGHTS
from duologue.files import replacing_folder

_EARLIER_SHARE = 0.25


def blend(tuned: Path, earlier: Path, output: Path) -> None:
    """All three are folders as `duologue export` writes them."""
    with safe_open(tuned / WEIGHTS, "pt") as file:
        metadata = file.metadata()
    old = load_file(earlier / WEIGHTS)
    mixed = {
        name: (_EARLIER_SHARE * old[name].float() + (1 - _EARLIER_SHARE) * new.float()).to(new)
        for name, new in load_file(tuned / WEIGHTS).items()
    }
    with replacing_folder(output) as scratch:
        shutil.copytree(tuned, scratch, dirs_exist_ok=True)
        save_file(mixed, scratch / WEIGHTS, metadata)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("tuned", "earlier", "output"):
        parser.add_argument(name, type=Path)
    blend(**vars(parser.parse_args()))
