"""What our backends add to SGLang's own, whatever the cache."""

from typing import Any

import numpy as np

from fa4opt.engines.startup import refuse
from fa4opt.flash import flash_attn_with_kvcache

FA3 = 3  # the version under which SGLang looks its kernels up


class Recording:
    """Notes each step's lengths in `_steps`, unless that is None."""

    needs_cpu_seq_lens: bool
    speculative_num_draft_tokens: int

    def _record_in(self, steps: Any) -> None:
        self._steps = steps
        self.needs_cpu_seq_lens |= steps is not None

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)  # type: ignore[misc]
        self._record(forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        super().init_forward_metadata_out_graph(forward_batch, in_capture)  # type: ignore[misc]
        if not in_capture:
            self._record(forward_batch)

    def _record(self, batch: Any) -> None:
        if not self._steps or batch.seq_lens_cpu is None:
            return
        keys = batch.seq_lens_cpu.numpy()[: batch.batch_size]
        if batch.forward_mode.is_target_verify():
            drafted = self.speculative_num_draft_tokens
            self._steps.note(np.full_like(keys, drafted), keys + drafted)
        elif batch.forward_mode.is_decode():
            self._steps.note(np.ones_like(keys), keys)
        elif queries := getattr(batch, "extend_seq_lens_cpu", None):
            self._steps.note(np.array(queries[: len(keys)]), keys[: len(queries)])


class InPlaceOfFA3:
    """For SGLang's FlashAttention backend, whose calls over a cache then go to `_with_cache`."""

    _without_cache: Any = None

    def _with_cache(self, **arguments: Any) -> Any:
        return flash_attn_with_kvcache(**arguments)

    def _init_flash_attention_functions(self, device_capability: Any) -> None:
        def with_cache(
            *, cu_seqlens_k_new: Any = None, max_seqlen_k: Any = None, **rest: Any
        ) -> Any:
            """SGLang has written the new keys itself, so their starts mean nothing here."""
            return self._with_cache(**rest)

        self._get_scheduler_metadata = self._get_fa_runtime_policy = None
        self._fa_kernels = {FA3: (self._without_cache, with_cache)}

    def _ver_for(self, layer: Any, *, needs_fa4: bool = False) -> int:
        if needs_fa4:
            refuse({"masks that SGLang writes for FlashAttention-4": True})
        return FA3
