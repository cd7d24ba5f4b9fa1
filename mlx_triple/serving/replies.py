"""A reply's tokens as OpenAI's objects, whole or in chunks."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ..generation.streaming import TextStream

if TYPE_CHECKING:
    from ..data.tokenizer import Tokenizer
    from ..generation.batch import Draw
    from .engine import Job
    from .requests import Request

# What OpenAI reports for a token that cannot occur. JSON has no infinity.
_IMPOSSIBLE = -9999.0


class Scored(NamedTuple):
    offset: int  # of the token, in the characters of the reply
    scores: list[tuple[int, float]]


class Piece(NamedTuple):
    text: str
    tokens: list[Scored]
    finish_reason: str | None


def pieces(draws: Iterable[Draw], tokenizer: Tokenizer, stops: list[str]) -> Iterator[Piece]:
    """The text up to the first stop string, and the tokens that made it. What may begin one is held back."""
    stream, held, sent = TextStream(tokenizer), "", 0
    waiting: list[Scored] = []
    for _, token, reason, scores in draws:
        if reason != "stop":
            waiting.append(Scored(sent + len(held), scores))
            held += stream.add(token)
        if reason:
            held += stream.finish()
        if found := [held.index(stop) for stop in stops if stop in held]:
            size, reason = min(found), "stop"
        elif reason:
            size = len(held)
        else:
            open_ends = (i for i in range(len(held)) if any(stop.startswith(held[i:]) for stop in stops))
            size = next(open_ends, len(held))
        sent += size
        ready = [each for each in waiting if each.offset < sent or (reason and not found)]
        if size or reason:
            yield Piece(held[:size], ready, reason)
            held, waiting = held[size:], waiting[len(ready) :]
        if reason:
            return


class Reply:
    def __init__(self, request: Request, job: Job, tokenizer: Tokenizer, model_name: str) -> None:
        self._request, self._job, self._tokenizer, self._tokens = request, job, tokenizer, 0
        self.text = ""  # so far
        chat = "chat.completion.chunk" if request.stream else "chat.completion"
        self._header = {
            "id": f"{'chatcmpl' if request.chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat if request.chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }

    def whole(self, draws: Iterable[Draw]) -> dict[str, Any]:
        parts = list(self._pieces(draws))
        tokens = [token for part in parts for token in part.tokens]
        piece = Piece(self.text, tokens, parts[-1].finish_reason)
        message = {"role": "assistant", "content": piece.text, "refusal": None}
        return {**self._header, "choices": [self._choice(piece, message=message)], "usage": self._usage()}

    def chunks(self, draws: Iterable[Draw]) -> Iterator[dict[str, Any]]:
        header: dict[str, Any] = self._header | ({"usage": None} if self._request.stream_usage else {})
        if self._request.chat:
            opening = {"index": 0, "delta": {"role": "assistant", "content": ""}}
            yield {**header, "choices": [{**opening, "logprobs": None, "finish_reason": None}]}
        for piece in self._pieces(draws):
            yield {**header, "choices": [self._choice(piece, delta={"content": piece.text})]}
        if self._request.stream_usage:
            yield {**header, "choices": [], "usage": self._usage()}

    def _pieces(self, draws: Iterable[Draw]) -> Iterator[Piece]:
        def counted() -> Iterator[Draw]:
            for draw in draws:
                self._tokens += 1
                yield draw

        for piece in pieces(counted(), self._tokenizer, self._request.stops):
            self.text += piece.text
            yield piece

    def _choice(self, piece: Piece, **for_chats: Any) -> dict[str, Any]:
        text = for_chats if self._request.chat else {"text": piece.text}
        logprobs = None if self._request.alternatives is None else self._logprobs(piece.tokens)
        return {"index": 0, **text, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _logprobs(self, tokens: list[Scored]) -> dict[str, Any]:
        rows = [[self._entry(*score) for score in token.scores] for token in tokens]
        if self._request.chat:
            return {"content": [{**own, "top_logprobs": top} for own, *top in rows], "refusal": None}
        return {
            "tokens": [row[0]["token"] for row in rows],
            "token_logprobs": [row[0]["logprob"] for row in rows],
            # The completions API lists the chosen token too, even if it is not among the likeliest.
            "top_logprobs": [{each["token"]: each["logprob"] for each in (*top, own)} for own, *top in rows],
            "text_offset": [token.offset for token in tokens],
        }

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = self._tokenizer.token_bytes(token)
        # Special tokens add no text, and still need names that tell them apart.
        name = data.decode(errors="backslashreplace") if data else f"<|{token}|>"
        return {"token": name, "logprob": max(_IMPOSSIBLE, logprob), "bytes": list(data)}

    def _usage(self) -> dict[str, Any]:
        prompt = len(self._request.ids)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._tokens,
            "total_tokens": prompt + self._tokens,
            "prompt_tokens_details": {"cached_tokens": self._job.cached},
        }
