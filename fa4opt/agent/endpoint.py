"""A language model behind an OpenAI-compatible endpoint, reached through the official client."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from fa4opt.core.children import KEY_VARIABLE, api_key
from fa4opt.core.errors import BadInput, RunFailed

SHORTEST_KEY = 8  # a shorter one is a placeholder such as EMPTY, which may be a word of a patch
RETRIES = 4  # the client backs off between them, and heeds Retry-After
CHARACTERS_A_TOKEN = 2.5  # code and numbers are dense, so a guess made with this errs high

Message = dict[str, str]


class EndpointFailed(RunFailed):
    """The endpoint gave no reply, even after the client's retries."""


class Reply(NamedTuple):
    text: str
    tokens: int  # of the prompt and the reply
    cut_off: bool
    refused: bool


def guess_tokens(messages: Sequence[Message]) -> int:
    return int(sum(len(each["content"]) for each in messages) / CHARACTERS_A_TOKEN)


@dataclass(frozen=True)
class Endpoint:
    url: str  # up to and including /v1
    model: str
    reply_tokens: int = 8192  # the most for one reply, with any reasoning
    key: str = field(default_factory=api_key, repr=False)

    def check(self) -> None:
        """Refuse what cannot work, before a run is begun."""
        try:
            parts = urlsplit(self.url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or not self.url.isprintable():
            raise BadInput("the endpoint must be a URL such as http://localhost:8000/v1")
        if "@" in parts.netloc or parts.query:
            raise BadInput(f"the endpoint's URL may hold no key or query; set {KEY_VARIABLE}")
        if not (self.key.isascii() and self.key.isprintable()):
            raise BadInput(f"{KEY_VARIABLE} has a character that cannot be sent")
        if not find_spec("openai"):
            raise RunFailed("the OpenAI client is not installed; fa4opt's `llm` extra brings it")

    def reply(self, messages: Sequence[Message], most_tokens: int, seconds: float) -> Reply:
        """`seconds` covers the retries too. The key is taken out of all that comes back."""
        # The client would send what these hold, such as keys and headers, to any endpoint.
        hidden = {key: os.environ.pop(key) for key in list(os.environ) if key.startswith("OPENAI_")}
        try:
            found = asyncio.run(self._ask(messages, most_tokens, seconds))
            choice = found.choices[0]
            said = choice.message.content or choice.message.refusal or ""
            text = self._without_key(said.encode(errors="replace").decode())
            counted = int(getattr(found.usage, "total_tokens", None) or 0)
        except TimeoutError:
            raise EndpointFailed(f"the endpoint gave no reply in {seconds:.0f} s") from None
        except (AttributeError, LookupError, TypeError, ValueError):  # the client checks no reply
            raise EndpointFailed(f"{self.url} did not answer with a chat completion") from None
        finally:
            os.environ.update(hidden)
        return Reply(
            text=text,
            tokens=counted if counted > 0 else guess_tokens([*messages, {"content": text}]),
            cut_off=choice.finish_reason == "length",
            refused=bool(choice.message.refusal) or choice.finish_reason == "content_filter",
        )

    async def _ask(self, messages: Any, most_tokens: int, seconds: float) -> Any:
        from openai import AsyncOpenAI, OpenAIError

        options: Any = {"api_key": self.key or "none", "max_retries": RETRIES, "timeout": None}
        try:
            async with (
                asyncio.timeout(seconds),
                AsyncOpenAI(base_url=self.url, **options) as client,
            ):
                return await client.chat.completions.create(
                    model=self.model, messages=messages, max_completion_tokens=most_tokens
                )
        except OpenAIError as error:
            raise EndpointFailed(f"{self.url}: {self._without_key(str(error))[:500]}") from None

    def _without_key(self, text: str) -> str:
        return text.replace(self.key, "[key]") if len(self.key) >= SHORTEST_KEY else text
