"""The attention calls that a tiny model really makes, for its config and for changes to it."""

import re
from collections import Counter

import torch
from transformers import CONFIG_MAPPING, AttentionInterface, AttentionMaskInterface
from transformers.initialization import no_init_weights
from transformers.masking_utils import sdpa_mask

from tests import tiny_models

LENGTH = 40
_BEARS = re.compile(
    "head|window|chunk|att|cap|kv|key|sink|local|global|loop|sliding|swa|causal|decoder|alibi|"
    "query|qk|bidir|spars|index|shared|interval|period|pattern|layers|mla|recur|relative"
)
_DOES_NOT = re.compile("bias$|norm|dropout|rope_|mamba|linear_|expert|moe|token_id|ssm|output_att")
# A file may hold keys that its class does not have, and some models read them all the same.
_STRAY = {"head_dim": 32, "num_key_value_heads": 1, "sliding_window": 10, "is_causal": False}
_STRAY |= {"attn_logit_softcapping": 7.0, "attention_chunk_size": 10}
_calls = []


def _record(module, q, k, v, mask, softcap=None, s_aux=None, is_causal=None, **others):
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    extra = any(others.get(name) is not None for name in ("position_bias", "indices", "sinks"))
    shown = "other" if extra or q.shape[2] != k.shape[2] else _mask_name(mask, causal, q.shape[2])
    sizes = q.shape[1], k.shape[1], q.shape[3], v.shape[3]
    _calls.append((*sizes, shown, float(softcap or 0), s_aux is not None, q.shape[2]))
    return q.new_zeros(len(q), q.shape[2], q.shape[1], v.shape[3]), None


def _mask_name(mask, causal, length):
    if mask is None:
        return "causal" if causal else "all"
    if mask.dtype != torch.bool or mask.shape[-2:] != (length, length):
        return "other"
    places, widest = torch.arange(length), int(mask.sum(-1).max())
    behind = places[:, None] - places
    known = {
        "all": behind < length,
        "causal": behind >= 0,
        f"window {widest}": (behind >= 0) & (behind < widest),
        f"chunks {widest}": (behind >= 0) & (places[:, None] // widest == places // widest),
        f"around {int(mask[0, 0, 0].sum()) - 1}": behind.abs() < mask[0, 0, 0].sum(),
    }
    return next((name for name, seen in known.items() if (mask == seen).all()), "other")


def _whole_mask(**named):
    return sdpa_mask(**named | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


AttentionInterface.register("recorded", _record)
AttentionMaskInterface.register("recorded", _whole_mask)


def settings_of(model_type):
    """A small model's, and then the same with one key changed at a time."""
    config_class = CONFIG_MAPPING[model_type]
    small = tiny_models.small_settings(config_class)
    yield "as it is", small
    known = config_class(**small).to_dict()
    for name, value in known.items():
        if not _BEARS.search(name) or _DOES_NOT.search(name):
            continue
        if isinstance(value, bool):
            others = [not value]
        elif isinstance(value, int | float):
            others = [2 * value if 0 < value <= 16 else type(value)(2)]
            others += [None] if re.search("window$|cap|chunk_size$|head_dim$", name) else []
        else:
            others = [2, True] if value is None else []
        for other in others:
            yield f"{name}={other}", small | {name: other}
    for name, value in _STRAY.items():
        if name not in known:
            yield f"{name}={value}", small | {name: value}


@torch.no_grad()
def observe(kind, model_type, settings):
    """The file's keys and a count of the calls. Raises if there is no such model."""
    config = CONFIG_MAPPING[model_type](**settings)
    keys = config.to_dict()
    with torch.device("meta"):
        if tiny_models.from_config(kind, config).num_parameters() > tiny_models.MOST_PARAMETERS:
            raise MemoryError
    with no_init_weights():
        model = tiny_models.from_config(kind, config, attn_implementation="recorded").eval()
    for weight in model.parameters():
        weight.zero_()
    _calls.clear()
    if model.main_input_name == "pixel_values":
        model(torch.zeros(1, config.num_channels, config.image_size, config.image_size))
    else:
        model(input_ids=torch.full((1, LENGTH), 5))
    return keys, Counter(_calls)
