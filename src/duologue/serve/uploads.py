"""A recording that a client posts, kept only until it has been transcribed."""

import asyncio
import tempfile
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack
from pathlib import Path

import av
import numpy as np
from starlette.requests import ClientDisconnect, Request

from duologue.audio import SAMPLE_RATE_HZ
from duologue.audio.io import stream_audio
from duologue.errors import DuologueError
from duologue.runtime.recognizer import Recognizer
from duologue.runtime.results import Word
from duologue.runtime.stt import StreamingRecognizer
from duologue.serve.endpoint import side_by_side
from duologue.serve.service import Service
from duologue.serve.settings import UPLOAD_SECONDS

# Playlists are left out: FFmpeg would open the files and addresses that they name.
_CONTAINERS = "aac,aiff,amr,asf,avi,caf,flac,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav"
_TOO_LONG = f"The recording is longer than {UPLOAD_SECONDS // 3600} hours. Split it."


class Upload:
    def __init__(self, service: Service, path: Path) -> None:
        self._service, self._path, self.seconds = service, path, 0.0
        self._over = threading.Event()  # the request, so that its worker stops too

    @classmethod
    async def save(
        cls, service: Service, pieces: AsyncIterator[bytes], stack: AsyncExitStack
    ) -> Upload:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        upload = cls(service, Path(folder, "upload"))
        stack.callback(upload._over.set)
        async with asyncio.timeout(service.settings.idle_seconds):
            with upload._path.open("wb") as file:
                async for piece in pieces:
                    file.write(piece)
        await asyncio.to_thread(upload._check)
        return upload

    def _check(self) -> None:
        options = {"format_whitelist": _CONTAINERS}
        try:
            with av.open(self._path, container_options=options) as file:
                if (file.duration or 0) > UPLOAD_SECONDS * av.time_base:
                    raise DuologueError(_TOO_LONG)
        except av.FFmpegError as error:
            raise DuologueError("The upload is not audio, or is damaged.") from error

    def _blocks(self) -> Iterator[np.ndarray]:
        try:
            for block in stream_audio(self._path):
                if self._over.is_set():
                    return
                self.seconds += len(block) / SAMPLE_RATE_HZ
                if self.seconds > UPLOAD_SECONDS + 1:  # a header can understate it
                    raise DuologueError(_TOO_LONG)
                yield block
        except DuologueError as error:
            raise DuologueError(str(error).replace(str(self._path), "The upload")) from error

    def words(self, recognizer: Recognizer | StreamingRecognizer) -> AsyncIterator[Word]:
        return self._service.each(recognizer.transcribe_stream(self._blocks()))

    async def all_words(
        self, recognizer: Recognizer | StreamingRecognizer, request: Request
    ) -> list[Word]:
        words: list[Word] = []

        async def collect() -> None:
            words.extend([word async for word in self.words(recognizer)])

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            raise ClientDisconnect

        await side_by_side(collect(), watch())
        return words
