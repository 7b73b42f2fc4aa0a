"""Finds a config's attention calls by running Transformers' own model for it, with no weights.

Transformers is given keys and no path, and its hub is off meanwhile. So it fetches nothing, and
runs no code but its own.
"""

import inspect
import json
import logging
import os
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import transformers
from huggingface_hub import constants as hub
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto as auto

from fa4opt.core.errors import BadInput
from fa4opt.workloads.model_calls import IMPLEMENTATION, Seen, observing, register
from fa4opt.workloads.weightless import Weightless

TOKENS = 13  # no model has so many experts or streams, so a square of them is attention's
PATCHES = 32  # along each side of an image, for a tower that takes any size
MAX_KINDS_OF_LAYER = 32
_SPARSE = ("indexed_attention", "deepseek_sparse_attention")  # by the version of Transformers
_PLAIN = ("full_attention", "sliding_attention", "chunked_attention", "hybrid", "hybrid_sliding")
_RECURRENT = {"linear_attention", "mamba", "recurrent", "conv", "hybrid", "hybrid_sliding"}
# These hold no attention, are slow to run, and may call kernels that need a GPU.
_SKIPPED = re.compile(r"(GatedDeltaNet|DeltaAttention|Mamba2?Mixer|(?<!Parallel)Experts)$")
_WAY_OUT = "Record its batches, or write a table."


class Observed(NamedTuple):
    text: tuple[Seen, ...]
    image: tuple[Seen, ...]  # of a vision tower, for one image
    longest: int | None
    hybrid: bool
    joins_images: bool  # an image's tokens may see each other both ways


@lru_cache(maxsize=16)
def observe(keys_as_json: str) -> Observed:
    register()
    keys = json.loads(keys_as_json)
    with _quiet_and_offline(), _as_bad_input("refuses it"):
        config = _config_of(keys)
        if config.is_encoder_decoder:
            raise BadInput(f"it is an encoder-decoder, whose two lengths are unknown. {_WAY_OUT}")
        try:
            found = _observe_whole(config, keys)
        except BadInput:
            # Its other parts may need inputs or packages that the text does not.
            fresh = _config_of(keys)
            if (text := fresh.get_text_config(decoder=True)) is fresh:
                raise
            found = _observe_whole(text, keys.get("text_config") or {})
    if not (found.text or found.image):
        raise BadInput(_no_calls(config))
    return found


def _no_calls(config: Any) -> str:
    return (
        f"a model of type {config.model_type!r} has no attention, or has it in code of its own, "
        f"which cannot be read. {_WAY_OUT}"
    )


@contextmanager
def _quiet_and_offline() -> Iterator[None]:
    with (
        patch.object(hub, "HF_HUB_OFFLINE", True),
        patch.dict(os.environ, USE_HUB_KERNELS="NO"),
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng([]),
        torch.no_grad(),
    ):
        level = logging.root.manager.disable
        logging.disable(logging.ERROR)
        try:
            yield
        finally:
            logging.disable(level)


@contextmanager
def _as_bad_input(what: str) -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except Exception as error:  # Transformers' checks raise errors of many types
        cause = " ".join(str(error).split())[:300]
        raise BadInput(f"Transformers {what}: {type(error).__name__}: {cause}") from None


def _config_of(keys: dict[str, Any]) -> Any:
    kind, known = keys.get("model_type", ""), transformers.CONFIG_MAPPING
    if kind == "mistral" and "layer_types" in keys:  # as `AutoConfig` has it
        kind = "ministral"
    if kind in known:
        config_class = known[kind]
    elif named := _named_class(keys.get("architectures")):  # the engines also go by this
        config_class = named.config_class
    elif (text := keys.get("text_config")) and text.get("model_type") in known:
        return _config_of(text)
    else:
        raise BadInput(
            f"Transformers {transformers.__version__} has no model of type {kind[:60]!r}, and a "
            f"checkpoint's own code is never run. {_WAY_OUT}"
        )
    given = json.loads(json.dumps(keys), object_hook=_decoded)  # its classes change their input
    given.pop("model_type", None)
    try:
        with _as_bad_input("refuses it"):
            config = config_class.from_dict(given)
    except BadInput:
        # An outer class may compare the text with towers that the file leaves out.
        text = keys.get("text_config") or {}
        if not all(text.get(key) for key in ("model_type", "num_hidden_layers")):
            raise
        return _config_of(text)
    text = config.get_text_config()
    if vars(text).get("use_sliding_window") is False and vars(text).get("layer_types"):
        text.layer_types = [each.replace("sliding_a", "full_a") for each in text.layer_types]
    if vars(text).get("head_dim", 0) is None and not keys.get("per_layer_config"):
        text.head_dim = text.hidden_size // text.num_attention_heads  # a few models leave it unset
    return config


def _decoded(table: dict[str, Any]) -> Any:
    """Transformers writes infinity as a table."""
    return float(table["__float__"]) if set(table) == {"__float__"} else table


def _named_class(names: Any) -> Any:
    name = names[0] if isinstance(names, list) and names else None
    if not (isinstance(name, str) and name[:1].isupper() and name in dir(transformers)):
        return None
    with suppress(Exception):  # it may need a package that is missing
        if issubclass(found := getattr(transformers, name), transformers.PreTrainedModel):
            return found
    return None


def _class_of(config: Any) -> Any:
    named = _named_class(config.architectures)
    if named and named.config_class is type(config):
        return named
    kind = config.model_type
    tables = [auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, auto.MODEL_FOR_CAUSAL_LM_MAPPING]
    if kind in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not vars(config).get("is_decoder"):
        tables = []
    tables += [auto.MODEL_FOR_MULTIMODAL_LM_MAPPING] if tables else []
    for table in (*tables, auto.MODEL_MAPPING):
        if type(config) in table:
            found = table[type(config)]
            return found[0] if isinstance(found, tuple) else found
    # A part of a larger model has its class beside that model's.
    home = type(config).__module__.replace(".configuration_", ".modeling_")
    for each in vars(__import__(home, fromlist=["_"])).values():
        is_its = getattr(each, "config_class", None) is type(config)
        if is_its and "forward" in vars(each):
            return each
    raise BadInput(f"Transformers has no model for a config of type {kind!r}. {_WAY_OUT}")


def _observe_whole(config: Any, keys: dict[str, Any]) -> Observed:
    with _as_bad_input("cannot build it"):
        model_class = _class_of(config)
    if "ATTENTION_FUNCTIONS" not in _source(model_class) and not config.sub_configs:
        raise BadInput(_no_calls(config))
    changes = keys.get("per_layer_config")
    if changes and "per_layer_config" not in _source(model_class):
        return _observe_by_layer(model_class, config, keys)
    return _run(model_class, config)


def _source(model_class: Any) -> str:
    return inspect.getsource(sys.modules[model_class.__module__])


def _observe_by_layer(model_class: Any, config: Any, keys: dict[str, Any]) -> Observed:
    """This class makes all its layers alike, so it is run once for each kind of layer."""
    changes = {int(layer): each for layer, each in keys["per_layer_config"].items()}
    kinds = defaultdict(set)
    for layer in range(config.num_hidden_layers):
        own = dict(changes.get(layer, {}))
        if unknown := (skipped := set(own.pop("skip", ()))) - {"attention", "mlp"}:
            raise BadInput(f"per_layer_config skips {min(unknown)[:60]!r}, which is not known here")
        if "attention" not in skipped:
            own = {key: each for key, each in own.items() if not re.search("inter|expert", key)}
            kinds[json.dumps(own, sort_keys=True)].add(layer)
    if not 0 < len(kinds) <= MAX_KINDS_OF_LAYER:
        raise BadInput(f"per_layer_config must leave 1 to {MAX_KINDS_OF_LAYER} kinds of attention")
    shared, calls = {key: each for key, each in keys.items() if key != "per_layer_config"}, []
    for kind, layers in kinds.items():
        found = _run(model_class, _config_of(shared | json.loads(kind)))
        if any(each.layer is None for each in found.text):
            raise BadInput("it has a per_layer_config, but its model does not number its layers")
        calls += [each for each in found.text if each.layer in layers]
    return found._replace(text=tuple(calls))


def _run(model_class: Any, config: Any) -> Observed:
    text: list[Seen] = []
    image: list[Seen] = []
    with Weightless() as mode:
        with _as_bad_input("cannot build it"), no_init_weights():
            options = {"attn_implementation": IMPLEMENTATION, "dtype": torch.float32}
            model = model_class._from_config(config, **options).eval()
        for module in model.modules():
            if _SKIPPED.search(name := type(module).__name__):
                module.forward = _unchanged
            elif name.lower().endswith("moe"):
                module.forward = partial(_if_it_can, module.forward)
        if model.main_input_name == "pixel_values":
            with _as_bad_input("cannot run it on an image"):
                image = _image_calls(model)
        else:
            with _as_bad_input("cannot run it on text"), observing() as text:
                model(input_ids=torch.full((1, TOKENS), 3), use_cache=False)
            if any(len(each) > 3 and each[-2:] == (TOKENS, TOKENS) for each in mode.softmaxes):
                raise BadInput(_no_calls(config))
            with suppress(Exception):  # the caller says that the tower is left out
                image = _image_calls(_tower(model))
    settings = config.get_text_config(decoder=True)
    kinds = getattr(settings, "layer_types", None) or ()
    blocks = getattr(settings, "layers_block_type", None) or ()
    longest = getattr(settings, "max_position_embeddings", None)
    return Observed(
        tuple(_checked(each, kinds) for each in text),
        tuple(image),
        longest if isinstance(longest, int) and longest > 0 else None,
        bool(_RECURRENT & {*kinds, *blocks}),
        hasattr(config, "vision_config") and "block_sequence_ids" in _source(model_class),
    )


def _unchanged(hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return hidden_states


def _if_it_can(forward: Any, hidden_states: torch.Tensor, *more: Any, **named: Any) -> Any:
    """A config that is written by hand may not say how to choose among experts."""
    with suppress(TypeError):
        return forward(hidden_states, *more, **named)
    return hidden_states


def _checked(call: Seen, kinds: Any) -> Seen:
    """A short prompt does not show what a layer does with its cache, or at length."""
    objection = call.objection
    kind = kinds[call.layer] if call.layer is not None and call.layer < len(kinds) else None
    if kind and kind not in (*_PLAIN, *_RECURRENT) and not (call.chosen and kind in _SPARSE):
        objection = objection or f"its layers are of the type {kind!r}"
    if call.lengths != (1, TOKENS, TOKENS):
        objection = objection or "its queries and keys are not its tokens"
    return call._replace(objection=objection)


def _tower(model: Any) -> Any:
    parts = (each for each in model.modules() if isinstance(each, transformers.PreTrainedModel))
    return next(each for each in parts if each.config is model.config.vision_config)


def _image_calls(tower: Any) -> list[Seen]:
    config = tower.config
    channels = getattr(config, "num_channels", None) or getattr(config, "in_channels", 3)
    with observing() as calls:
        if "grid_thw" in inspect.signature(tower.forward).parameters:
            width = channels * config.temporal_patch_size * config.patch_size**2
            tower(torch.zeros(PATCHES**2, width), grid_thw=torch.tensor([[1, PATCHES, PATCHES]]))
        else:
            size = config.image_size
            tower(torch.zeros(1, channels, *((size, size) if isinstance(size, int) else size)))
    return calls
