"""Offers our attention to Transformers, and decides as each model is built whether it may be used.

We take the masks and the calls that PyTorch's attention (SDPA) takes. That is right for a model
that supports SDPA and cannot tell us from it. Any other model must be on a tested list.
"""

import ast
import inspect
import sys
import warnings
from functools import cache, wraps
from typing import Any

from fa4opt.huggingface.attention import attention_forward
from fa4opt.huggingface.documents import refuse_unmarked
from fa4opt.huggingface.masks import is_unpacked, make_mask, with_documents

# These do not claim to support SDPA, but match eager attention in tests/test_model_types.py.
TESTED_WITHOUT_SDPA = frozenset({"gemma2", "got_ocr2", "gpt_oss"})
# These tell us from SDPA by name, and are right with the masks that `make_mask` gives them.
_TESTED_BY_NAME = ("gemma4", "gemma4_unified")
_names: set[str] = set()


def register_transformers(name: str = "fa4opt") -> str:
    """Make `attn_implementation=name` work, and return the name.

    A model that is not known to be right with it keeps an attention of Transformers' own, with a
    warning. Calls that the kernel cannot serve go to PyTorch's attention, with one warning a
    process, and those that neither can serve raise `BadInput`.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    _names.add(name)
    AttentionInterface.register(name, attention_forward)
    AttentionMaskInterface.register(name, make_mask)  # without this, models drop their masks
    _check_models_as_they_are_built()
    _show_masks_the_positions()
    return name


@cache
def _show_masks_the_positions() -> None:
    """Transformers hides packing in a mask's function, and drops it beside padding or a cache."""
    from transformers import masking_utils

    prepare = masking_utils._preprocess_mask_arguments

    def prepared(*given: Any, **named: Any) -> Any:
        if len(given) < 5 or given[0]._attn_implementation not in _names:
            return prepare(*given, **named)
        config, embeddings, padding, past, positions, *rest = given
        positions = None if is_unpacked(padding, positions) else positions
        found = prepare(config, embeddings, padding, past, positions, *rest, **named)
        return found if found[0] else with_documents(found, past, positions)

    masking_utils._preprocess_mask_arguments = prepared


@cache
def _check_models_as_they_are_built() -> None:
    """Transformers checks models against its own implementations only, and has no hook for others.
    By the first call it is too late, since a model that needs the check may never call us."""
    from transformers import PreTrainedModel

    choose = PreTrainedModel.get_correct_attn_implementation

    @wraps(choose)
    def checked(model: Any, *given: Any, **named: Any) -> Any:
        chosen = choose(model, *given, **named)
        if chosen not in _names:
            return chosen
        if not (cause := _unfitness(model)):
            is_sparse = hasattr(sys.modules.get(type(model).__module__), "create_compression_mask")
            if is_sparse and _refuse_unmarked not in model._forward_pre_hooks.values():
                model.register_forward_pre_hook(_refuse_unmarked, with_kwargs=True)
            return chosen
        other = "sdpa" if model._supports_sdpa else "eager"
        message = f"fa4opt leaves {type(model).__name__} to {other} attention, because {cause}"
        warnings.warn(message, stacklevel=2)
        _replace_implementation(model.config, other)
        return other

    PreTrainedModel.get_correct_attn_implementation = checked


def _replace_implementation(config: Any, implementation: str) -> None:
    """A model's parts may read configs of their own, which must agree with its masks."""
    if config._attn_implementation in _names:
        config._attn_implementation_internal = implementation
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            _replace_implementation(part, implementation)


def _refuse_unmarked(model: Any, _: Any, named: dict[str, Any]) -> None:
    if model.config._attn_implementation in _names:
        refuse_unmarked(named)


def _unfitness(model: Any) -> str | None:
    if not model._supports_sdpa and model.config.model_type not in TESTED_WITHOUT_SDPA:
        return "it does not support SDPA, whose masks fa4opt takes"
    homes = {owner.__module__ for owner in type(model).__mro__ if hasattr(owner, "_supports_sdpa")}
    tested = {f"transformers.models.{name}.modeling_{name}" for name in _TESTED_BY_NAME}
    if any(map(_picks_by_name, homes - tested - {"transformers.modeling_utils"})):
        return "it picks its attention by the implementation's name"
    return None


@cache
def _picks_by_name(module: str) -> bool:
    try:
        source = inspect.getsource(sys.modules[module])
    except (KeyError, OSError, TypeError):  # a class from a notebook, whose bases are still read
        return False
    return any(map(_tells_us_from_sdpa, ast.walk(ast.parse(source))))


def _tells_us_from_sdpa(node: ast.AST) -> bool:
    """It compares the implementation's name with "sdpa", or looks it up in a table of its own."""
    if isinstance(node, ast.Compare):
        text = ast.unparse(node)
        return "attn_implementation" in text and "'sdpa'" in text
    if (
        isinstance(node, ast.Subscript)
        and getattr(node.slice, "attr", "") == "_attn_implementation"
    ):
        return not ast.unparse(node.value).endswith("ATTENTION_FUNCTIONS")
    return False
