"""A model's attention calls, from its Hugging Face `config.json`."""

import json
import re
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError

from fa4opt.core.dtypes import SIXTEEN_BIT
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.core.records import Record, first_problem, read_text
from fa4opt.workloads.features import Features
from fa4opt.workloads.mix import Call, Foreign, Mix
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.requests import parse_requests
from fa4opt.workloads.traffic import Traffic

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
# A config does not say all that a model's code does, so other types are refused.
KNOWN_TYPES = (
    "llama", "granite", "olmo2", "mistral", "mixtral", "phi3", "qwen2", "qwen2_moe", "qwen3",
    "qwen3_moe", "qwen3_next", "gemma", "gemma2", "gemma3_text", "gpt_oss", "deepseek_v2",
    "deepseek_v3",
)  # fmt: skip

_DTYPES = {each.torch: each.name for each in SIXTEEN_BIT}
_FULL, _SLIDING, _RECURRENT = "full_attention", "sliding_attention", "linear_attention"
_NO_ATTENTION = (_RECURRENT, "mamba", "conv", "mlp", "moe")
_POOLS = re.compile(r"(?<!Chat)(?<!LMHead)Model$|Classification|Embedding|Reward|QuestionAnswering")
# Such a checkpoint has a causal model's type, and its own code takes the mask away.
_BOTH_WAYS = re.compile(r"Bidirectional|BiModel|EncoderModel")
_NOT_CAUSAL = "it is not a causal model. Write its shapes in a table."
_TOWER = re.compile(r"\w{0,20}(vision|visual|audio|speech)_(config|tower)")


class _Keys(Record):
    """Transformers is given only these, so a key with no bearing on attention can stop nothing."""

    model_type: str = ""
    num_hidden_layers: PositiveInt | None = Field(None, le=MAX_LAYERS)
    num_attention_heads: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None
    hidden_size: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt | None = None
    layer_types: list[str] | None = None
    per_layer_config: dict[int, dict[str, Any]] | None = None
    sliding_window: NonNegativeInt | None = None
    use_sliding_window: bool | None = None
    max_window_layers: NonNegativeInt | None = None
    sliding_window_pattern: PositiveInt | None = None
    full_attention_interval: PositiveInt | None = None
    attn_logit_softcapping: NonNegativeFloat | None = None
    use_bidirectional_attention: bool | None = None
    is_causal: bool = True
    qk_nope_head_dim: PositiveInt | None = None
    qk_rope_head_dim: PositiveInt | None = None
    v_head_dim: PositiveInt | None = None
    kv_lora_rank: PositiveInt | None = None
    index_topk: PositiveInt | None = None


@dataclass(frozen=True)
class Model:
    """A model's config, and how the model is served."""

    config: Path  # the file, or the folder that holds it
    tp: int = 1  # the GPUs that share each layer's heads
    page_size: int = DEFAULT_PAGE_SIZE
    fp8_cache: bool = False  # the engines then round Q to e4m3 too
    traffic: Traffic | None = None  # its requests, in place of the `STEPS`

    def __str__(self) -> str:
        return str(self.config)


class _Layer(NamedTuple):
    features: Features
    latent: Features | None  # what decoding attends to, if that is a latent cache
    objection: str | None  # why no workload describes it


class Served(NamedTuple):
    mix: Mix  # one GPU's calls in 100 of the `STEPS`
    hybrid: bool  # some layers keep a recurrent state, to whose size vLLM raises its pages
    layers: Counter[_Layer]
    longest: int  # the most tokens in a request
    pools: bool  # it embeds or scores its input, and so never decodes

    def calls_of(self, requests: list[tuple[int, int]]) -> Counter[Call]:
        """One GPU's calls in a step with these requests."""
        calls: Counter[Call] = Counter()
        for layer, count in self.layers.items():
            calls.update(dict.fromkeys(_calls(layer, requests), count))
        return calls


def read_served(model: Model) -> Served:
    path = model.config / "config.json" if model.config.is_dir() else model.config
    whole = _read_json(path)
    if not isinstance(whole.get("model_type"), str):
        raise BadInput(f"{path} is not a Hugging Face config: it has no model_type")
    text = whole["text_config"] if isinstance(whole.get("text_config"), dict) else whole
    mix = Mix()
    try:
        config = _text_config(whole, text)
        if _BOTH_WAYS.search(str(whole.get("architectures"))):
            raise BadInput(_NOT_CAUSAL)
        dtype = "fp8" if model.fp8_cache else _cache_dtype(whole, text, path, mix.notes)
        kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
        layers = Counter(
            _layer(each, kind, Features(dtype=dtype, page_size=model.page_size), model.tp)
            for each, kind in zip(config.per_layer_config, kinds, strict=True)
            if kind not in _NO_ATTENTION and "attention" not in getattr(each, "skip", ())
        )
        longest = config.per_layer_config[0].max_position_embeddings
    except ValidationError as error:
        raise BadInput(f"{path} is not a valid config: {first_problem(error)}") from None
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None

    steps: Any = STEPS
    if pools := _only_pools(whole, path):
        steps = [(*STEPS[-1][:2], 100)]
        mix.notes.append("The model embeds or scores its input, so it has no steps of decoding.")
    for step, lengths, times in steps:
        requests = [(min(q, longest), min(k, longest)) for q, k in parse_requests(lengths)]
        for layer, count in layers.items():
            name = f"{step}-window" if layer.features.window else step
            for call in _calls(layer, requests):
                mix.add(call, times * count, name=name)
    if not model.traffic:
        assumed = ", ".join(f"{times} {step}" for step, _, times in steps)
        mix.notes.append(f"The lengths are assumed: of 100 steps, {assumed}.")
    towers = ", ".join(key for key in whole if _TOWER.fullmatch(key) and whole[key])
    if towers or text is not whole:
        mix.notes.append(
            f"Only the text layers are read. The attention of the rest ({towers or 'any tower'}) "
            "is left out, and counts in no share."
        )
    if whole["model_type"] == "gemma3":
        mix.notes.append(
            "Its image tokens see each other both ways. So on fa4opt's backends vLLM refuses it, "
            "and SGLang serves only text."
        )
    if hybrid := _RECURRENT in kinds:
        mix.notes.append(
            "vLLM enlarges a hybrid model's pages. To tune for that, give --page-size."
        )
    return Served(mix, hybrid, layers, longest, pools)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(read_text(path, "model's config", MAX_CONFIG_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        raise BadInput(f"{path} is not JSON: {error}") from None
    return _table(found)


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _text_config(whole: dict[str, Any], text: dict[str, Any]) -> Any:
    """Transformers' own config class is given keys and no path, so it fetches and runs nothing."""
    try:
        from transformers import CONFIG_MAPPING
    except ImportError:
        raise RunFailed("--model needs Transformers; fa4opt's `models` extra brings it") from None

    given = _Keys.model_validate(text)
    keys = given.model_dump(exclude_unset=True)
    if given.head_dim and given.num_attention_heads:  # some classes check it, though it is unused
        keys["hidden_size"] = given.head_dim * given.num_attention_heads
    outer, config = whole["model_type"], None
    wraps = outer in CONFIG_MAPPING and "text_config" in CONFIG_MAPPING[outer].sub_configs
    # An outer class may have defaults for the text. It may also compare the text with its towers,
    # whose sizes it is not given. A text that has its own sizes is then read alone.
    has_sizes = given.model_type and given.num_hidden_layers and given.num_attention_heads
    try:
        if wraps and text is not whole and given.model_type in (*KNOWN_TYPES, ""):
            with suppress(Exception) if has_sizes else nullcontext():
                config = CONFIG_MAPPING[outer](text_config=keys).text_config
        if config is None and given.model_type in KNOWN_TYPES:
            config = CONFIG_MAPPING[given.model_type](**keys)
    except Exception as error:  # its checks raise errors of many types
        raise BadInput(f"Transformers refuses it: {' '.join(str(error).split())[:300]}") from None
    if (kind := given.model_type if config is None else type(config).model_type) not in KNOWN_TYPES:
        raise BadInput(
            f"it is a model of type {(kind or outer)[:60]!r}, whose attention is not "
            f"known here. The known types are {', '.join(KNOWN_TYPES)}. Record its batches, or "
            "write a table."
        )
    if not hasattr(config, "per_layer_config"):
        raise RunFailed("--model needs a newer Transformers; fa4opt's `models` extra brings it")
    return config


def _cache_dtype(whole: dict[str, Any], text: dict[str, Any], path: Path, notes: list[str]) -> str:
    """As vLLM settles it, from what compressed-tensors and ModelOpt write."""
    keys = whole | {key: value for key, value in text.items() if value}
    beside = path.with_name("hf_quant_config.json")
    stated = _table(keys.get("quantization_config") or keys.get("compression_config"))
    stated = stated or (_read_json(beside) if beside.is_file() else {})
    stated |= _table(stated.get("quantization"))
    if scheme := stated.get("kv_cache_scheme") or stated.get("kv_cache_quant_algo"):
        form = [_table(scheme).get(key) for key in ("type", "num_bits")]
        if form != ["float", 8] and str(scheme).lower() not in ("fp8", "fp8_e4m3"):
            raise BadInput(f"its KV cache is quantized, and not to FP8: {str(scheme)[:200]}")
        notes.append("The checkpoint asks for an FP8 cache.")
        return "fp8"
    stored = str(keys.get("dtype") or keys.get("torch_dtype") or "not given")
    if stored not in _DTYPES:
        notes.append(f"The config's type is {stored[:60]}, so bf16 is assumed.")
    return _DTYPES.get(stored, "bf16")


def _only_pools(whole: dict[str, Any], path: Path) -> bool:
    """Sentence Transformers' checkpoints may name a causal model, and say more in another file."""
    names = whole.get("architectures")
    named = isinstance(names, list) and all(_POOLS.search(str(name)) for name in names or [""])
    return named or path.with_name("modules.json").is_file()


def _layer(config: Any, kind: str | None, cache: Features, tp: int) -> _Layer:
    """One GPU's share. A key counts only if the class has it, since a model ignores the others."""
    keys: Any = _Keys.model_validate(vars(config))
    if keys.use_bidirectional_attention or not keys.is_causal:
        raise BadInput(_NOT_CAUSAL)
    if skipped := set(getattr(config, "skip", ())) - {"mlp"}:
        raise BadInput(f"per_layer_config skips {min(skipped)[:60]!r}, which is not known here")
    family = type(config)
    is_latent, has_window = hasattr(family, "kv_lora_rank"), hasattr(family, "sliding_window")
    heads = keys.num_attention_heads
    kv_heads = heads if is_latent else keys.num_key_value_heads or heads
    if tp < 1 or heads % tp or (kv_heads % tp and tp % kv_heads):
        raise BadInput(f"--tp {tp} cannot share {heads} heads and {kv_heads} KV heads evenly")
    if not (size := keys.head_dim or keys.hidden_size // heads):
        raise BadInput("it gives no head size: hidden_size is less than the heads")
    if kind == _SLIDING and not keys.sliding_window and keys.use_sliding_window is not False:
        raise BadInput("it has sliding layers, but no sliding_window")
    features = replace(
        cache,
        heads=heads // tp,
        kv_heads=max(1, kv_heads // tp),  # past that, GPUs hold copies of a KV head
        head_dim=size,
        head_dim_v=size,
        causal=True,
        window=(keys.sliding_window or 0) if kind == _SLIDING or (has_window and not kind) else 0,
        softcap=(keys.attn_logit_softcapping or 0.0) if family.model_type == "gemma2" else 0.0,
        sinks=family.model_type == "gpt_oss",
    )
    objection = "it is sparse attention" if keys.index_topk else None
    if kind not in (_FULL, _SLIDING, None):
        objection = f"its layers are of the type {kind!r}"
    if not is_latent:
        return _Layer(features, None, objection)
    # Prompts are expanded into ordinary heads, and decoding attends to the latent cache itself.
    rank, rotary = keys.kv_lora_rank, keys.qk_rope_head_dim
    features = replace(features, page_size=0)
    return _Layer(
        replace(features, head_dim=keys.qk_nope_head_dim + rotary, head_dim_v=keys.v_head_dim),
        replace(features, kv_heads=1, head_dim=rank + rotary, head_dim_v=rank),
        objection,
    )


def _calls(layer: _Layer, requests: list[tuple[int, int]]) -> list[Call]:
    if layer.objection:
        return [Foreign.like(Batch.of(layer.features, requests), layer.objection)]
    calls: list[Call] = []
    if ordinary := [each for each in requests if each[0] > 1 or not layer.latent]:
        calls.append(Batch.of(layer.features, ordinary))
    if layer.latent and (decoding := [each for each in requests if each[0] == 1]):
        reason = "it decodes from a latent cache (MLA)"
        calls.append(Foreign.like(Batch.of(layer.latent, decoding), reason))
    return calls
