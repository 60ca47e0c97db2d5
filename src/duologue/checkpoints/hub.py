"""Finding a model's folder, and reading the files in it."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import tokenizers
from huggingface_hub import errors
from torch import Tensor

from duologue.errors import DuologueError
from duologue.files import StrPath, read_text

_WEIGHTS = ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json")


def _is_whole(folder: Path, names: Sequence[str]) -> bool:
    index = folder / _WEIGHTS[2]
    weights = read_json(index)["weight_map"].values() if index.exists() else _WEIGHTS[:1]
    return all((folder / name).exists() for name in (*names, *weights))


def model_folder(
    source: StrPath, needed: Sequence[str] = ("config.json",), optional: Sequence[str] = ()
) -> Path:
    """A folder as it is, or a hub id's copy. The network is used only while files are missing."""
    if Path(source).is_dir():
        return Path(source)
    try:
        cached = huggingface_hub.try_to_load_from_cache(str(source), (*needed, *_WEIGHTS)[0])
        if isinstance(cached, str) and _is_whole(Path(cached).parent, needed):
            return Path(cached).parent
        patterns = [*_WEIGHTS, *needed, *optional]
        folder = Path(huggingface_hub.snapshot_download(str(source), allow_patterns=patterns))
    except errors.HFValidationError as error:
        raise DuologueError(f"{source} is neither a folder nor a hub id (owner/name).") from error
    except errors.RepositoryNotFoundError as error:
        raise DuologueError(
            f"{source} is not a folder, and the hub has no such model that you may read. "
            "Check the name, or run `hf auth login`."
        ) from error
    except Exception as error:  # the hub client passes on whatever its HTTP library raises
        raise DuologueError(
            f"Cannot download {source} ({type(error).__name__}). "
            "Check the network, or give a folder that holds the model."
        ) from error
    if not _is_whole(folder, needed):
        raise DuologueError(
            f"Cannot get {', '.join([*needed, 'safetensors weights'])} for {source}. "
            "Check the network, and that the model has those files."
        )
    return folder


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except FileNotFoundError as error:
        raise DuologueError(f"{path} is missing.") from error
    except json.JSONDecodeError as error:
        raise DuologueError(f"{path} is not valid JSON: {error}.") from error


class TensorFiles:
    """A folder's safetensors files, read one tensor at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.paths = sorted(folder.glob("model*.safetensors"))
        if not self.paths:
            raise DuologueError(f"{folder} holds no model.safetensors.")
        self._files = {}
        for path in self.paths:
            try:
                file = safetensors.safe_open(path, "pt")
            except safetensors.SafetensorError as error:
                raise DuologueError(f"{path} is truncated or damaged. Fetch it again.") from error
            self._files.update(dict.fromkeys(file.keys(), file))

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._files:
            raise DuologueError(f"The weights in {self.folder} lack the tensor {name}.")
        return self._files[name].get_tensor(name)


def read_tokenizer(folder: Path) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing more specific
        raise DuologueError(f"Cannot read {path}: {error}.") from error
