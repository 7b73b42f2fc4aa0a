"""A model's attention calls, from its Hugging Face `config.json`."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError

from fa4opt.core.errors import BadInput
from fa4opt.core.records import Record, first_problem, read_text
from fa4opt.workloads.mix import Call, Foreign, Mix
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.requests import parse_requests

MAX_CONFIG_BYTES = 2**24
MAX_LAYERS = 10_000
DEFAULT_PAGE_SIZE = 16  # vLLM's

# A served model's steps: a name, the requests, and how many of every 100 steps are like that.
STEPS = (
    ("decode", "64 x 1 over 512..8192", 60),
    ("decode-few", "4 x 1 over 2048..32768", 25),
    ("mixed", "1 x 2048 over 8192 + 32 x 1 over 512..8192", 10),
    ("prefill", "4 x 512..4096", 5),
)

_DTYPES = {"bfloat16": "bf16", "float16": "fp16"}
_FULL, _SLIDING = "full_attention", "sliding_attention"
_NO_ATTENTION = ("linear_attention", "mamba", "conv", "mlp", "moe")


class _Config(Record):
    """The keys that bear on attention, as Transformers names them."""

    model_type: str
    num_hidden_layers: PositiveInt = Field(le=MAX_LAYERS)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    hidden_size: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    layer_types: list[str] | None = None
    sliding_window: NonNegativeInt | None = None
    use_sliding_window: bool = False
    max_window_layers: NonNegativeInt = 28
    sliding_window_pattern: PositiveInt | None = None
    full_attention_interval: PositiveInt = 4
    attn_logit_softcapping: NonNegativeFloat | None = None
    use_bidirectional_attention: bool | None = None
    is_causal: bool = True
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    kv_lora_rank: PositiveInt = 512
    index_topk: PositiveInt | None = None


@dataclass(frozen=True)
class _Family:
    """What a type of model does that its config does not say."""

    windows: str = "none"  # which layers have one: none, all, late, or those between full ones
    full_every: int = 0  # with "between"
    sinks: bool = False
    capped: bool = False  # whether it applies `attn_logit_softcapping`
    latent: bool = False
    hybrid: bool = False  # only every `full_attention_interval`-th layer has attention
    # Transformers leaves a key out of a file where it has these values.
    defaults: tuple[tuple[str, Any], ...] = ()


def _family(defaults: dict[str, Any] | None = None, **traits: Any) -> _Family:
    return _Family(defaults=tuple((defaults or {}).items()), **traits)


_GEMMA = {"head_dim": 256, "num_key_value_heads": 4, "num_attention_heads": 8}
_GEMMA |= {"num_hidden_layers": 26, "sliding_window": 4096}
_QWEN = {"sliding_window": 4096}
# A config's keys do not say all that its attention does, so other types are refused.
FAMILIES = {
    "llama": _family(),
    "granite": _family(),
    "olmo2": _family(),
    "mistral": _family({"num_key_value_heads": 8, "sliding_window": 4096}, windows="all"),
    "mixtral": _family({"num_key_value_heads": 8}, windows="all"),
    "phi3": _family(windows="all"),
    "qwen2": _family(_QWEN, windows="late"),
    "qwen2_moe": _family(_QWEN, windows="unknown"),
    "qwen3": _family(_QWEN | {"head_dim": 128}, windows="late"),
    "qwen3_moe": _family(_QWEN, windows="unknown"),
    "qwen3_next": _family({"head_dim": 256}, hybrid=True),
    "gemma": _family({"head_dim": 256}),
    "gemma2": _family(
        _GEMMA | {"attn_logit_softcapping": 50}, windows="between", full_every=2, capped=True
    ),
    "gemma3_text": _family(_GEMMA, windows="between", full_every=6),
    "gpt_oss": _family(
        {"head_dim": 64, "sliding_window": 128}, windows="between", full_every=2, sinks=True
    ),
    "deepseek_v2": _family(latent=True),
    "deepseek_v3": _family(latent=True),
}


@dataclass(frozen=True)
class Model:
    """A model's config, and how the model is served."""

    config: Path  # the file, or the folder that holds it
    tp: int = 1  # the GPUs that share each layer's heads
    page_size: int = DEFAULT_PAGE_SIZE
    fp8_cache: bool = False  # the engines then round Q to e4m3 too

    def __str__(self) -> str:
        return str(self.config)


def read_model(model: Model) -> Mix:
    """One GPU's calls in 100 of the `STEPS`."""
    config, family = _read_config(model.config)
    mix = Mix()
    layer = _layer(config, family, model, mix.notes)
    kinds = Counter(kind for kind in _layer_types(config, family) if kind not in _NO_ATTENTION)
    longest = config.max_position_embeddings or 2**30
    for step, text, times in STEPS:
        requests = tuple((min(q, longest), min(k, longest)) for q, k in parse_requests(text))
        for kind, layers in kinds.items():
            name = f"{step}-window" if kind == _SLIDING else step
            for call in _calls(replace(layer, requests=requests), kind, config, family):
                mix.add(call, times * layers, name=name)
    mix.notes.append(
        f"The lengths are assumed: of 100 steps, {', '.join(f'{n} {s}' for s, _, n in STEPS)}."
    )
    return mix


def _read_config(path: Path) -> tuple[_Config, _Family]:
    path = path / "config.json" if path.is_dir() else path
    try:
        whole = json.loads(read_text(path, "model's config", MAX_CONFIG_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        raise BadInput(f"{path} is not JSON: {error}") from None
    if not isinstance(whole, dict) or "model_type" not in whole:
        raise BadInput(f"{path} is not a Hugging Face config: it has no model_type")
    keys = whole
    if isinstance(text := whole.get("text_config"), dict):
        keys = {name: whole[name] for name in ("dtype", "torch_dtype") if name in whole} | text
    if not (family := FAMILIES.get(kind := str(keys.get("model_type")))):
        raise BadInput(
            f"{path} is a model of type {kind[:60]!r}, whose attention is not known here. The "
            f"known types are {', '.join(FAMILIES)}. Record its batches, or write a table."
        )
    try:
        config = _Config.model_validate(dict(family.defaults) | keys)
    except ValidationError as error:
        raise BadInput(f"{path} is not a valid {kind} config: {first_problem(error)}") from None
    if config.use_bidirectional_attention or not config.is_causal:
        raise BadInput(f"{path} is not a causal model. Write its shapes in a table.")
    return config, family


def _layer(config: _Config, family: _Family, model: Model, notes: list[str]) -> Batch:
    """The features that all layers share on one GPU."""
    heads, tp = config.num_attention_heads, model.tp
    kv_heads = heads if family.latent else config.num_key_value_heads or heads
    if tp < 1 or heads % tp or (kv_heads % tp and tp % kv_heads):
        raise BadInput(f"--tp {tp} cannot share {heads} heads and {kv_heads} KV heads evenly")
    size = config.head_dim or (config.hidden_size or 0) // heads
    if family.latent:
        size = config.qk_nope_head_dim + config.qk_rope_head_dim
    if not size:
        raise BadInput(f"{model} gives no head size: it needs head_dim or hidden_size")
    stored = config.dtype or config.torch_dtype
    if stored not in _DTYPES:
        notes.append(f"The config's type is {stored or 'not given'}, so bf16 is assumed.")
    return Batch(
        ((1, 1),),
        heads=heads // tp,
        kv_heads=max(1, kv_heads // tp),  # past that, GPUs hold copies of a KV head
        head_dim=size,
        head_dim_v=config.v_head_dim if family.latent else size,
        softcap=(config.attn_logit_softcapping or 0.0) if family.capped else 0.0,
        sinks=family.sinks,
        page_size=0 if family.latent else model.page_size,
        dtype="fp8" if model.fp8_cache else _DTYPES.get(stored or "", "bf16"),
    )


def _layer_types(config: _Config, family: _Family) -> list[str]:
    count = config.num_hidden_layers
    if config.layer_types:
        if len(config.layer_types) != count:
            raise BadInput(f"layer_types has {len(config.layer_types)} entries for {count} layers")
        return config.layer_types
    if family.windows == "unknown" and config.use_sliding_window:
        raise BadInput("the config has use_sliding_window, but no layer_types to say where")

    def kind(index: int) -> str:
        if family.hybrid and (index + 1) % config.full_attention_interval:
            return "linear_attention"
        period = config.sliding_window_pattern or family.full_every or 1
        windowed = {
            "all": True,
            "late": config.use_sliding_window and index >= config.max_window_layers,
            "between": (index + 1) % period,
        }
        return _SLIDING if config.sliding_window and windowed.get(family.windows) else _FULL

    return [kind(index) for index in range(count)]


def _calls(batch: Batch, kind: str, config: _Config, family: _Family) -> list[Call]:
    if kind not in (_FULL, _SLIDING):
        return [Foreign.like(batch, f"its layers are of the type {kind[:60]!r}")]
    if config.index_topk:
        return [Foreign.like(batch, "it is sparse attention")]
    if kind == _SLIDING:
        if not config.sliding_window:
            raise BadInput("the config has sliding layers, but no sliding_window")
        return [replace(batch, window=config.sliding_window)]
    if not family.latent:
        return [batch]
    # Prompts are expanded into ordinary heads, and decoding attends to the latent cache itself.
    calls: list[Call] = []
    if prompts := tuple(each for each in batch.requests if each[0] > 1):
        calls.append(replace(batch, requests=prompts))
    if decoding := tuple(each for each in batch.requests if each[0] == 1):
        rank = config.kv_lora_rank
        sizes = {"kv_heads": 1, "head_dim": rank + config.qk_rope_head_dim, "head_dim_v": rank}
        latent = replace(batch, requests=decoding, **sizes)  # type: ignore[arg-type]
        calls.append(Foreign.like(latent, "it decodes from a latent cache (MLA)"))
    return calls
