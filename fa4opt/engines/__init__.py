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
        _route_vllm_s_latent_layers()


def _route_vllm_s_latent_layers() -> None:
    """A name stands for one class in vLLM, and a latent cache needs classes of its own."""
    from vllm.platforms import current_platform as platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    choose = platform.get_attn_backend_cls

    def with_ours(selected: Any, attn_selector_config: Any, **more: Any) -> Any:
        is_ours = selected is AttentionBackendEnum.CUSTOM and __name__ in selected.get_path()
        if not (is_ours and attn_selector_config.use_mla):
            return choose(selected, attn_selector_config=attn_selector_config, **more)
        from fa4opt.engines.vllm_latent import backend_path

        return backend_path(attn_selector_config, platform.get_device_capability())

    platform.get_attn_backend_cls = with_ours


def register_sglang() -> None:
    """Offer `--attention-backend fa4opt`."""
    from sglang.srt import server_args
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    @register_attention_backend(SGLANG_NAME)
    def create(runner: Any) -> Any:
        from fa4opt.engines.sglang import backend_for

        return backend_for(runner)

    _offer_to_sglang_s_drafts()
    server_args.add_attention_backend_choices([SGLANG_NAME])
    server_args.add_chunked_prefix_cache_attention_backend(SGLANG_NAME)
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
            from fa4opt.engines.sglang import DraftBackend, backend_for

            runner, steps = factory.draft_model_runner, factory.speculative_num_steps
            made = (
                DraftBackend(runner, factory.topk, steps)
                if stamps_children
                else backend_for(runner)
            )
            return SGLANG_NAME, made

        return choose(factory, setting, table | {SGLANG_NAME: create}, error, stamps_children)

    DraftBackendFactory._create_backend = with_ours
