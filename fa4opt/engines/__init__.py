"""Attention backends for serving engines. Each engine calls its function here by entry point.

They do so in every process and whichever backend is chosen, so this imports nothing until then.
"""

from functools import cache
from typing import Any

SGLANG_NAME = "fa4opt"


def register_vllm() -> None:
    """Offer `--attention-backend CUSTOM`, unless another plugin has taken that name."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, "fa4opt.engines.vllm.Backend")


def register_sglang() -> None:
    """Offer `--attention-backend fa4opt`."""
    from sglang.srt import server_args
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    @register_attention_backend(SGLANG_NAME)
    def create(runner: Any) -> Any:
        from fa4opt.engines.sglang import Backend

        return Backend(runner)

    _offer_to_sglang_s_drafts()
    server_args.add_attention_backend_choices([SGLANG_NAME])
    server_args.add_deterministic_attention_backend_choices([SGLANG_NAME])
    server_args.add_radix_supported_deterministic_attention_backend_choices([SGLANG_NAME])


@cache
def _offer_to_sglang_s_drafts() -> None:
    """SGLang keeps its drafts' backends in a table of its own, which has no hook."""
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    choose = DraftBackendFactory._create_backend

    def with_ours(
        factory: Any, setting: str, table: Any, error: str, stamps_children: bool = False
    ) -> Any:
        def create() -> tuple[str, Any]:
            from fa4opt.engines.sglang import Backend, DraftBackend

            runner, steps = factory.draft_model_runner, factory.speculative_num_steps
            made = DraftBackend(runner, factory.topk, steps) if stamps_children else Backend(runner)
            return SGLANG_NAME, made

        return choose(factory, setting, table | {SGLANG_NAME: create}, error, stamps_children)

    DraftBackendFactory._create_backend = with_ours
