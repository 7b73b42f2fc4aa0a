"""A server's requests, from a table or from JSON lines."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Traffic:
    """A file of requests, and how the engine batches them."""

    file: Path
    max_batched_tokens: int = 8192  # vLLM's server on an H100
    max_requests: int = 1024  # likewise
    step_ms: float = 8  # to read the weights once: those of 8B parameters, on an H100
