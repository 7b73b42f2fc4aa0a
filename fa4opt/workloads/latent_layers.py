"""The calls that an engine makes for a layer with a latent cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fa4opt.workloads.features import Features
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.requests import Request

# A request with up to this many queries reads the cache as it is. For more, it is cheaper to
# expand each key into ordinary heads.
LATENT_QUERIES = 128
LATENT_PAGE_SIZE = 64  # what the engines choose for such a cache


class LatentLayer(NamedTuple):
    cached: Features
    new: Features  # a prompt's new tokens attend to each other, in ordinary heads
    earlier: Features  # and to their context, which is merged in by LSE

    @classmethod
    def of(cls, cached: Features, head_dim: int, head_dim_v: int, dtype: str) -> "LatentLayer":
        sizes = {"head_dim": head_dim, "head_dim_v": head_dim_v, "kv_heads": cached.heads}
        earlier = Features(heads=cached.heads, dtype=dtype, lse=True, **sizes)  # type: ignore[arg-type]
        return cls(cached, replace(earlier, causal=True), earlier)

    def requests_of(self, step: Sequence[Request]) -> tuple[list[Request], ...]:
        """Of each of the three calls. Prompts are expanded only if they would choose every key."""
        prompts = [each for each in step if each[0] > LATENT_QUERIES]
        if any(keys > self.cached.top_k > 0 for _, keys in prompts):
            return list(step), [], []
        short = [each for each in step if each[0] <= LATENT_QUERIES]
        return short, [(q, q) for q, _ in prompts], [(q, k - q) for q, k in prompts if k > q]

    def calls_of(self, step: Sequence[Request]) -> list[Batch]:
        pairs = zip(self, self.requests_of(step), strict=True)
        return [Batch.of(features, requests) for features, requests in pairs if requests]
