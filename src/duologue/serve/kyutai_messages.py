"""The msgpack messages of Kyutai's speech protocols."""

import math
from typing import Annotated, Any, Literal

import msgpack
import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, TypeAdapter, model_validator

from duologue.errors import DuologueError
from duologue.runtime.session import MAX_CHARACTERS

FULL = "no free channels"
_MOST_SPEAKER_FRAMES = 1_000


def _as_bytes(data: Any) -> Any:
    """Rust's serde writes bytes as a list of numbers."""
    return bytes(data) if isinstance(data, list) and {*map(type, data)} <= {int} else data


class Audio(BaseModel):
    type: Literal["Audio"]
    pcm: list[float] = Field(fail_fast=True)

    @property
    def samples(self) -> np.ndarray:
        return np.array(self.pcm, np.float64)


class OggOpus(BaseModel):
    type: Literal["OggOpus"]
    data: Annotated[bytes, BeforeValidator(_as_bytes)]


class Marker(BaseModel):
    type: Literal["Marker"]
    id: int = Field(ge=-(2**63), lt=2**63)


class Init(BaseModel):
    type: Literal["Init"]


class Text(BaseModel):
    type: Literal["Text"] = "Text"
    text: str = Field(max_length=MAX_CHARACTERS)


class Voice(BaseModel):
    type: Literal["Voice"]
    embeddings: list[Annotated[float, Field(ge=-1e4, le=1e4)]] = Field(fail_fast=True)
    shape: tuple[PositiveInt, PositiveInt, Annotated[int, Field(gt=0, le=_MOST_SPEAKER_FRAMES)]]

    @model_validator(mode="after")
    def _fills_its_shape(self) -> Voice:
        if math.prod(self.shape) != len(self.embeddings):
            raise ValueError(f"{len(self.embeddings)} numbers do not fill {list(self.shape)}")
        return self


class Eos(BaseModel):
    type: Literal["Eos"] = "Eos"


_BY_TYPE = Field(discriminator="type")
_HEARD: TypeAdapter[Any] = TypeAdapter(Annotated[Audio | OggOpus | Marker | Init, _BY_TYPE])
_READ: TypeAdapter[Any] = TypeAdapter(Annotated[Text | Voice | Eos, _BY_TYPE])


def _unpacked(message: str | bytes) -> Any:
    try:
        return msgpack.unpackb(message)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise DuologueError("The message is not binary msgpack.") from error


def parse_for_recognition(message: str | bytes) -> Audio | OggOpus | Marker | Init:
    return _HEARD.validate_python(_unpacked(message))


def parse_for_speech(message: str | bytes) -> Text | Voice | Eos:
    if isinstance(message, str):
        return Text(text=message)
    return Eos() if message == b"\0" else _READ.validate_python(_unpacked(message))


def packed(kind: str, **fields: Any) -> bytes:
    """Samples are single floats, as upstream's are; times keep their precision."""
    return msgpack.packb({"type": kind, **fields}, use_single_float=kind == "Audio")


def error(message: str) -> bytes:
    return packed("Error", message=message)
