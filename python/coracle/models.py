"""Language models and embedding models, from a hub, a folder or a GGUF file."""

import json
import os
import secrets
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

import numpy as np

from . import _native
from ._device import Device, device_of

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]
"""A question, or the messages of a chat, each with a role and a content."""

_USUAL_MAX_TOKENS = 256


class GenerateOptions(TypedDict, total=False):
    """The keywords of `LanguageModel.stream`."""

    max_tokens: int | None
    temperature: float
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str]
    logprobs: int | None
    json_schema: Mapping[str, Any] | None
    seed: int | None
    raw: bool


@dataclass(frozen=True)
class Piece:
    """One step of a reply. It prints as its text."""

    token: int
    text: str
    """The text that the token completes. It is empty in the middle of a character."""
    stop: Literal["end", "length"] | None
    """On the last piece: "end" if the model has finished, and "length" if the reply was cut."""
    logprob: float | None = None
    """With `logprobs`: the model's own, before the temperature and any penalty."""
    top_logprobs: list[tuple[int, float]] | None = None
    """The likeliest tokens with theirs."""

    def __str__(self) -> str:
        return self.text


class LanguageModel:
    """A model that generates text. Weights that do not fit the device are paged.

    `adapter` is the folder of a LoRA adapter, and `context` limits the tokens of prompt and reply.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        device: Device | str | None = None,
        *,
        adapter: str | os.PathLike[str] | None = None,
        context: int | None = None,
    ) -> None:
        self.device = device_of(device)
        self._model = _native.LanguageModel(os.fspath(name), self.device, adapter, context)
        self.context_length = self._model.context_length
        self.has_chat_template = self._model.has_chat_template

    def encode(self, text: Prompt) -> list[int]:
        """The tokens of a text as it is, or of the prompt that asks for a chat's next message."""
        if isinstance(text, str):
            return self._model.encode(text)
        return self._model.encode_chat(json.dumps([dict(it) for it in text]))

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of some tokens, without the special ones."""
        return self._model.decode(tokens)

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        stop: str | Sequence[str] = (),
        logprobs: int | None = None,
        json_schema: Mapping[str, Any] | None = None,
        seed: int | None = None,
        raw: bool = False,
    ) -> Iterator[Piece]:
        """Answers a question, or the last message of a chat, a token at a time.

        A temperature of 0 always takes the likeliest token. The model's files have the defaults of
        `max_tokens`, `top_k`, `top_p` and `repetition_penalty`. The reply ends before any text in
        `stop`, and is held to `json_schema`. `logprobs` is how many of the likeliest tokens each
        piece reports. `raw` continues a text without the chat template.
        """
        if raw and not isinstance(prompt, str):
            raise TypeError("a raw prompt is a text")
        if isinstance(prompt, str) and not raw:
            prompt = [{"role": "user", "content": prompt}]
        tokens = self.encode(prompt)
        if max_tokens is None:
            stated = self._model.max_reply_length(len(tokens))
            max_tokens = _USUAL_MAX_TOKENS if stated is None else stated
        settings = {
            "temperature": temperature,
            "seed": secrets.randbits(64) if seed is None else seed,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "repetition_penalty": repetition_penalty,
            "presence_penalty": presence_penalty,
            "frequency_penalty": frequency_penalty,
            "logit_bias": list((logit_bias or {}).items()),
            "stop": [stop] if isinstance(stop, str) else list(stop),
            "logprobs": logprobs,
            "json_schema": None if json_schema is None else json.dumps(json_schema),
        }
        reply = self._model.start(tokens, max_tokens, settings)
        return (Piece(*step) for step in iter(reply.next, None))

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> str:
        """The whole text of a `stream`. It warns if that was cut at its limit."""
        pieces = list(self.stream(prompt, **options))
        if pieces and pieces[-1].stop == "length":
            warnings.warn("the reply was cut at max_tokens, or a full context", stacklevel=2)
        return "".join(piece.text for piece in pieces)


class EmbeddingModel:
    """A model that turns texts into vectors, as sentence-transformers does."""

    def __init__(self, name: str | os.PathLike[str], device: Device | str | None = None) -> None:
        self.device = device_of(device)
        self._model = _native.EmbeddingModel(os.fspath(name), self.device)
        self.width = self._model.width
        self.max_tokens = self._model.max_tokens

    def embed(
        self, texts: str | Sequence[str], *, prompt_name: str | None = None, normalize: bool = False
    ) -> np.ndarray[Any, np.dtype[np.float32]]:
        """A row for each text, or one vector for one text. It warns of a text that was cut."""
        listed = [texts] if isinstance(texts, str) else list(texts)
        data, is_cut = self._model.embed(listed, prompt_name, normalize)
        if any(is_cut):
            message = f"{sum(is_cut)} of the texts were cut to the model's {self.max_tokens} tokens"
            warnings.warn(message, stacklevel=2)
        vectors = np.frombuffer(data, np.float32)
        return vectors if isinstance(texts, str) else vectors.reshape(len(listed), self.width)
