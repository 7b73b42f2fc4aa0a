"""A served model's attention calls, from its Hugging Face `config.json`."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fa4opt.core.dtypes import SIXTEEN_BIT
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.core.records import read_text
from fa4opt.workloads.features import MAX_SIZE, Features
from fa4opt.workloads.latent_layers import LATENT_PAGE_SIZE, LatentLayer
from fa4opt.workloads.later_keys import calls_around, calls_for_images
from fa4opt.workloads.mix import Call, Foreign, Mix
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.requests import Request, parse_requests
from fa4opt.workloads.traffic import Traffic
from fa4opt.workloads.wide_heads import launches_of

if TYPE_CHECKING:
    from fa4opt.workloads.model_calls import Seen
    from fa4opt.workloads.model_runs import Observed

MAX_CONFIG_BYTES = 2**24
MAX_LAYERS, MAX_COUNT = 1000, 100_000  # the second is of heads, experts and the like
MAX_DEPTH = 8
DEFAULT_PAGE_SIZE = 16  # vLLM's

# A served model's steps: a name, the requests, and how many of every 100 steps are like that.
STEPS = (
    ("decode", "64 x 1 over 512..8192", 60),
    ("decode-few", "4 x 1 over 2048..32768", 25),
    ("mixed", "1 x 2048 over 8192 + 32 x 1 over 512..8192", 10),
    ("prefill", "4 x 512..4096", 5),
)

_DTYPES = {each.torch: each.name for each in SIXTEEN_BIT}
_POOLS = re.compile(r"(?<!Chat)(?<!LMHead)Model$|Classification|Embedding|Reward|QuestionAnswering")
# Such a checkpoint has a causal model's type, and its own code takes the mask away.
_BOTH_WAYS = re.compile(r"Bidirectional|BiModel|EncoderModel")
_TOWER = re.compile(r"\w{0,20}(vision|visual|audio|speech)_(config|tower)")
# These have no bearing on attention, so they are kept from Transformers and can stop nothing.
_UNREAD = re.compile(
    r"_.*|auto_map|(quantization|compression)_config|id2label|label2id|num_labels|problem_type|"
    r"(torch_)?dtype|\w*_implementation|output_attentions|return_dict"
)
_LAYERS = re.compile(r"(n|num)_(\w*_)?(layers?|blocks|loops|cycles)|\w*coder_layers|depth")
_COUNTS = re.compile(r"(n|num)_\w*(heads?|experts|groups|codebooks)|moe_num_experts")
_SIZES = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")


@dataclass(frozen=True)
class Model:
    """A model's config, and how the model is served."""

    config: Path  # the file, or the folder that holds it
    tp: int = 1  # the GPUs that share each layer's heads
    page_size: int | None = None  # by default vLLM's
    fp8_cache: bool = False  # the engines then round Q to e4m3 too
    traffic: Traffic | None = None  # its requests, in place of the `STEPS`
    scaled_cache: bool = False  # an FP8 latent cache whose keys have scales, under bf16 queries

    def __str__(self) -> str:
        return str(self.config)


class _Layer(NamedTuple):
    features: Features
    latent: LatentLayer | None = None
    chunk: int = 0  # a query sees only the keys in its own chunk of this many
    reach: int | None = None  # of a window with two sides, on either
    objection: str | None = None  # why no workload describes it


class Served(NamedTuple):
    mix: Mix  # one GPU's calls for text in 100 of the `STEPS`
    hybrid: bool  # some layers keep a recurrent state, to whose size vLLM raises its pages
    layers: Counter[_Layer]
    longest: int  # the most tokens in a request
    pools: bool  # it embeds or scores its input, and so never decodes
    own_caches: float  # the share of the layers that do not read another's cache
    tower: Mix  # a vision tower's calls in those steps, which the engines make themselves
    with_images: tuple[Batch, ...]  # what else the text layers call, in a step that has an image
    with_prompts: tuple[Batch, ...]  # and what latent layers call, for prompts of any length

    def calls_of(self, requests: list[Request]) -> Counter[Call]:
        """One GPU's calls in a step with these requests."""
        calls: Counter[Call] = Counter()
        for layer, count in self.layers.items():
            for call in _calls(layer, requests):
                calls[call] += count
        return calls


def read_served(model: Model) -> Served:
    path = model.config / "config.json" if model.config.is_dir() else model.config
    whole = _read_json(path)
    if not isinstance(whole.get("model_type"), str):
        raise BadInput(f"{path} is not a Hugging Face config: it has no model_type")
    try:
        return _served(model, whole, path)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def _served(model: Model, whole: dict[str, Any], path: Path) -> Served:
    if _BOTH_WAYS.search(str(whole.get("architectures"))):
        raise BadInput("it is not a causal model, and its code is not run. Write a table.")
    mix, text = Mix(), _table(whole.get("text_config"))
    stored = _stored_dtype(whole, text, mix.notes)
    in_fp8 = model.fp8_cache or _asks_for_fp8(whole, text, path, mix.notes)
    seen = _observed(whole)
    encodes = any(each.mask.kind in ("all", "around") and not each.objection for each in seen.text)
    usual = LATENT_PAGE_SIZE if any(each.latent for each in seen.text) else DEFAULT_PAGE_SIZE
    page_size = usual if model.page_size is None else model.page_size
    if model.scaled_cache and not any(each.latent and each.chosen for each in seen.text):
        raise BadInput("fp8_ds_mla is for a latent cache with chosen keys, which it does not have")
    cache = Features(dtype="fp8" if in_fp8 else stored, page_size=page_size)
    cache = Features(dtype=stored) if encodes else cache
    layers = Counter(_layer(each, cache, model, stored) for each in seen.text)

    steps: Any = STEPS
    if pools := encodes or _only_pools(whole, path):
        steps = [(*STEPS[-1][:2], 100)]
        mix.notes.append("The model embeds or scores its input, so it has no steps of decoding.")
    longest = min(seen.longest or MAX_SIZE, MAX_SIZE)
    for step, lengths, times in steps:
        requests = [(min(q, longest), min(k, longest)) for q, k in parse_requests(lengths)]
        for layer, count in layers.items():
            local = "-window" if layer.features.window or layer.reach else ""
            for call in _calls(layer, requests):
                mix.add(call, times * count, name=step + ("-chunks" if layer.chunk else local))
    if layers and not model.traffic:
        assumed = ", ".join(f"{times} {step}" for step, _, times in steps)
        mix.notes.append(f"The lengths are assumed: of 100 steps, {assumed}.")
    if any(layer.reach for layer in layers):
        mix.notes.append("A window with two sides runs as two causal calls, one on each side.")
    if whole.get("auto_map"):
        mix.notes.append("The checkpoint's own code is not run. Transformers' model is read.")
    if seen.hybrid:
        mix.notes.append(
            "vLLM enlarges a hybrid model's pages. To tune for that, give --page-size."
        )

    tower = Mix() if model.traffic else _tower(seen.image, stored, model.tp, steps[-1][2])
    unread = [key for key in whole if _TOWER.fullmatch(key) and whole[key]]
    unread = [key for key in unread if not (tower.calls and key == "vision_config")]
    if unread or (text and not tower.calls):
        mix.notes.append(
            f"The attention of the rest of the model ({', '.join(unread) or 'any tower'}) is left "
            "out, and counts in no share."
        )
    with_images = tuple(
        Batch.of(features, [(256, 256)])
        for layer in (layers if seen.joins_images else ())
        for call in calls_for_images(layer.features)
        for features in launches_of(call)
    )
    own_caches = 1 - sum(each.borrows for each in seen.text) / max(1, len(seen.text))
    expanded = (features for layer in layers for features in (layer.latent or ())[1:])
    others = with_images, tuple(Batch.of(features, [(256, 256)]) for features in expanded)
    return Served(mix, seen.hybrid, layers, longest, pools, own_caches, tower, *others)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(read_text(path, "model's config", MAX_CONFIG_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        raise BadInput(f"{path} is not JSON: {error}") from None
    return _table(found)


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _observed(whole: dict[str, Any]) -> "Observed":
    keys = json.dumps(_bearing(whole), sort_keys=True)
    if not find_spec("transformers"):
        raise RunFailed("--model needs Transformers; fa4opt's `models` extra brings it")
    try:
        from fa4opt.workloads.model_runs import observe
    except ImportError:
        raise RunFailed(
            "--model needs a newer Transformers; fa4opt's `models` extra brings it"
        ) from None
    return observe(keys)


def _bearing(keys: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    """The keys that Transformers is given. It loops over some counts, so those have limits."""
    if depth > MAX_DEPTH:
        raise BadInput(f"its tables are nested more than {MAX_DEPTH} deep")
    found = {}
    for name, value in keys.items():
        most = MAX_LAYERS if _LAYERS.fullmatch(name) else MAX_COUNT
        is_count = _LAYERS.fullmatch(name) or _COUNTS.fullmatch(name) or name == "head_dim"
        if is_count and isinstance(value, int | float) and value > most:
            raise BadInput(f"{name[:60]} is over the limit of {most:,}")
        if name in _SIZES and isinstance(value, int | float) and value < 1:
            raise BadInput(f"{name} must be at least 1, not {value}")
        if not _UNREAD.fullmatch(name):
            found[name] = _bearing(value, depth + 1) if isinstance(value, dict) else value
    size, heads = found.get("head_dim"), found.get("num_attention_heads")
    if isinstance(size, int) and isinstance(heads, int) and depth < 2:
        found.setdefault("hidden_size", size * heads)  # some classes check that the heads divide it
    return found


def _asks_for_fp8(
    whole: dict[str, Any], text: dict[str, Any], path: Path, notes: list[str]
) -> bool:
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
    return bool(scheme)


def _stored_dtype(whole: dict[str, Any], text: dict[str, Any], notes: list[str]) -> str:
    keys = whole | {key: value for key, value in text.items() if value}
    stored = str(keys.get("dtype") or keys.get("torch_dtype") or "not given")
    if stored not in _DTYPES:
        notes.append(f"The config's type is {stored[:60]}, so bf16 is assumed.")
    return _DTYPES.get(stored, "bf16")


def _only_pools(whole: dict[str, Any], path: Path) -> bool:
    """Sentence Transformers' checkpoints may name a causal model, and say more in another file."""
    names = whole.get("architectures")
    named = isinstance(names, list) and all(_POOLS.search(str(name)) for name in names or [""])
    return named or path.with_name("modules.json").is_file()


def _share(seen: "Seen", base: Features, tp: int) -> Features:
    """One GPU's heads."""
    heads, kv_heads, (kind, size) = seen.heads, seen.kv_heads, seen.mask
    if tp < 1 or heads % tp or (kv_heads % tp and tp % kv_heads):
        raise BadInput(f"--tp {tp} cannot share {heads} heads and {kv_heads} KV heads evenly")
    if not seen.head_dim:
        raise BadInput("it gives no head size: hidden_size is less than the heads")
    return replace(
        base,
        heads=heads // tp,
        kv_heads=max(1, kv_heads // tp),  # past that, GPUs hold copies of a KV head
        head_dim=seen.head_dim,
        head_dim_v=seen.head_dim_v,
        causal=kind not in ("all", "around"),
        window=size if kind == "window" else 0,
        **dict(seen.scores),
    )


def _layer(seen: "Seen", cache: Features, model: Model, dtype: str) -> _Layer:
    features, (kind, size) = _share(seen, cache, model.tp), seen.mask
    chunk, reach = size if kind == "chunks" else 0, size if kind == "around" else None
    layer = _Layer(features, None, chunk, reach, seen.objection)
    if not seen.latent or not features.causal:  # an encoder has no cache
        return layer
    rank, rotary = seen.latent
    cached: dict[str, Any] = {"kv_heads": 1, "head_dim": rank + rotary, "head_dim_v": rank}
    if model.scaled_cache:
        cached |= {"dtype": "fp8", "wide_queries": True, "row_scales": True}
    try:
        latent = replace(features, **cached, latent=True, top_k=seen.chosen)
    except BadInput as error:
        return layer._replace(objection=f"its cache has {rank} and {rotary} channels, and {error}")
    return layer._replace(latent=LatentLayer.of(latent, seen.head_dim, seen.head_dim_v, dtype))


def _calls(layer: _Layer, requests: list[Request]) -> list[Call]:
    if layer.objection:
        return [Foreign.like(Batch.of(layer.features, requests), layer.objection)]
    if layer.reach is not None:
        return [Batch.of(side, requests) for side in calls_around(layer.features, layer.reach)]
    if layer.chunk:
        requests = [part for request in requests for part in _in_chunks(*request, layer.chunk)]
    if layer.latent:
        return [*layer.latent.calls_of(requests)]
    return [Batch.of(each, requests) for each in launches_of(layer.features)]


def _in_chunks(queries: int, keys: int, chunk: int) -> Iterator[Request]:
    """The engines make a request of each chunk that has a query."""
    first = keys - queries
    for start, end in pairwise([*range(first - first % chunk, keys, chunk), keys]):
        yield end - max(start, first), end - start


def _tower(calls: Sequence["Seen"], dtype: str, tp: int, images: int) -> Mix:
    """A layer that attends within windows of an image makes a call for each, and gets one batch."""
    mix, by_module = Mix(), defaultdict(list)
    for seen in calls:
        by_module[seen.module].append(seen)
    for parts in by_module.values():
        first = parts[0]
        shared = tp if first.kv_heads % tp == 0 else 1  # or else each GPU holds the whole tower
        requests = [each.lengths[1:] for each in parts for _ in range(each.lengths[0])]
        layer = _layer(first, Features(dtype=dtype), Model(Path(), shared), dtype)
        for call in _calls(layer, requests):
            mix.add(call, images, name="image")
    if calls:
        mix.notes.append("Each step of prefill is assumed to have one image for the vision tower.")
    return mix
