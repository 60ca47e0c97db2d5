"""A chat model behind an OpenAI-compatible URL: Ollama, vLLM, llama.cpp and the like."""

import json
import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

import httpx
from httpx_sse import EventSource

from duologue.errors import DuologueError
from duologue.runtime.chat import MAX_REPLY_TOKENS, Message

KEY_VARIABLE = "DUOLOGUE_LLM_KEY"  # not OPENAI_API_KEY: that must not go to just any server
_TIMEOUT = httpx.Timeout(30, connect=5)


class RemoteModel:
    def __init__(self, url: str, name: str | None = None) -> None:
        """`url` is the API's base, such as http://localhost:11434/v1."""
        try:
            base = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise DuologueError(f"The chat server's URL is not valid: {error}.") from error
        base = base.copy_with(path=base.path.rstrip("/").removesuffix("/chat/completions") or "/v1")
        self._shown = base.copy_with(username=None, password=None, query=None)
        key = os.environ.get(KEY_VARIABLE)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._client = httpx.Client(base_url=base, headers=headers, timeout=_TIMEOUT)
        self._name = name or self._only_model()

    @contextmanager
    def _request(self, method: str, path: str, body: Any = None) -> Iterator[httpx.Response]:
        try:
            with self._client.stream(method, path, json=body) as response:
                if not response.is_success:
                    response.read()
                    detail = " ".join(response.text.split())[:200]
                    hint = f" Set {KEY_VARIABLE}." if response.status_code in (401, 403) else ""
                    raise DuologueError(
                        f"{self._shown} answered {response.status_code}: {detail}{hint}"
                    )
                yield response
        except httpx.HTTPError as error:
            raise DuologueError(
                f"No answer from {self._shown} ({error}). Is the server running?"
            ) from error
        except (json.JSONDecodeError, LookupError, TypeError, AttributeError) as error:
            raise DuologueError(
                f"{self._shown} does not answer like an OpenAI-compatible API."
            ) from error

    def _only_model(self) -> str:
        with self._request("GET", "models") as response:
            names = [model["id"] for model in json.loads(response.read())["data"]]
        if len(names) != 1:
            listed = ", ".join(names[:10]) or "no models"
            raise DuologueError(f"{self._shown} serves {listed}. Choose one with --llm-name.")
        return names[0]

    def conversation(self) -> RemoteModel:
        return self  # the server is given the whole history each time

    def prepare(self, messages: list[Message]) -> None:
        """Nothing is sent before the user has spoken."""

    def reply(self, messages: list[Message]) -> Generator[str]:
        empty = True
        with closing(self._pieces(messages)) as pieces:
            for piece in pieces:
                empty = empty and not piece.strip()
                yield piece
        if empty:
            raise DuologueError(
                f"{self._shown} gave no text in {MAX_REPLY_TOKENS} tokens. "
                "Use a model that answers without reasoning first."
            )

    def _pieces(self, messages: list[Message]) -> Generator[str]:
        body = {
            "model": self._name,
            "messages": messages,
            "stream": True,
            "max_tokens": MAX_REPLY_TOKENS,
        }
        with self._request("POST", "chat/completions", body) as response:
            if "text/event-stream" not in response.headers.get("content-type", ""):
                yield json.loads(response.read())["choices"][0]["message"]["content"] or ""
                return
            for event in filter(lambda event: event.data, EventSource(response).iter_sse()):
                if event.data == "[DONE]":
                    return
                chunk = event.json()
                if "error" in chunk:
                    raise DuologueError(f"{self._shown} reported an error: {chunk['error']}")
                for choice in chunk["choices"][:1]:  # a usage report has none
                    yield (choice.get("delta") or {}).get("content") or ""
