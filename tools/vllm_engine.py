"""A vLLM engine in a process of its own, so that two backends can be alive and take turns."""

import multiprocessing
import os
import random
import re
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

VOCABULARY = 4096
KERNEL_NAMES = {"fa4opt": "attention_serving|attention_fp8", "FA3": "FlashAttnFwdSm90"}
KERNEL_NAMES |= {"latent": "attention_latent"}
_PRIVATE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def prompts(lengths: Sequence[int]) -> list[dict[str, list[int]]]:
    chance = random.Random(0)
    return [{"prompt_token_ids": chance.choices(range(3, VOCABULARY), k=n)} for n in lengths]


class Answer(NamedTuple):
    tokens: list[int]  # given and generated
    logprobs: list[float]  # of those generated
    cached: int  # tokens that came from the prefix cache


def _scored(result: Any, earlier: list[Any]) -> tuple[list[int], list[float]]:
    """All the tokens, and the log-probabilities of the generated ones and the `earlier` ones."""
    tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
    tables = [*earlier, *result.outputs[0].logprobs]
    pairs = zip(tokens[-len(tables) :], tables, strict=True)
    return tokens, [table[token].logprob for token, table in pairs]


class Served:
    """What runs in the engine's process. `Engine.send` calls these methods by name."""

    def load(self) -> str:
        """Imports vLLM, which needs no GPU, and returns its version."""
        import vllm
        import vllm.v1.worker.gpu_worker
        from vllm import LLM

        self._start = LLM
        return str(vllm.__version__)

    def run(self, function: Callable[[], None]) -> None:
        function()

    def start(self, settings: dict[str, Any]) -> int:
        """Returns the page size that vLLM has settled on."""
        from vllm.config import PoolerConfig

        if settings.get("runner") == "pooling":
            settings["pooler_config"] = PoolerConfig(task="token_embed")
        self._llm = self._start(**settings)
        return int(self._llm.llm_engine.vllm_config.cache_config.block_size)

    def logprobs(self, lengths: Sequence[int], new: int) -> list[tuple[list[int], list[float]]]:
        return self.scored(new, prompts(lengths))

    def scored(self, new: int, requests: Any) -> list[tuple[list[int], list[float]]]:
        """Each request's tokens, given and generated, with the log-probability of all but one."""
        results = self._generate(requests, new, logprobs=1, prompt_logprobs=1)
        return [_scored(each, each.prompt_logprobs[1:]) for each in results]

    def encoded(self, requests: Any) -> list[tuple[list[int], list[list[float]]]]:
        """Each request's tokens, with a unit vector for each."""
        results = self._llm.encode(requests, pooling_task="token_embed", use_tqdm=False)
        return [(each.prompt_token_ids, each.outputs.data.tolist()) for each in results]

    def answers(self, requests: Sequence[list[int]], new: int, forget: bool) -> list[Answer]:
        """`forget` empties the prefix cache first."""
        if forget:
            assert self._llm.reset_prefix_cache()
        results = self._generate([{"prompt_token_ids": each} for each in requests], new, logprobs=1)
        return [Answer(*_scored(each, []), each.num_cached_tokens) for each in results]

    def prefilled(self, tokens: list[int]) -> list[float]:
        """The log-probabilities of these tokens but the first, when they are all a prompt."""
        assert self._llm.reset_prefix_cache()
        (result,) = self._generate([{"prompt_token_ids": tokens}], 1, logprobs=1, prompt_logprobs=1)
        return _scored(result, result.prompt_logprobs[1:])[1][:-1]

    def launches(self, steps: int) -> dict[str, int]:
        """How often the GPU ran each backend's kernel, inside graphs too."""
        import torch

        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._generate(prompts([100, 30]), steps)
            torch.cuda.synchronize()
        events = profile.key_averages()
        return {
            backend: sum(event.count for event in events if re.search(name, event.key))
            for backend, name in KERNEL_NAMES.items()
        }

    def seconds(self, lengths: Sequence[int], new: int, least: float) -> float:
        """The median time to serve these requests, which are repeated for `least` seconds."""
        requests, times = prompts(lengths), list[float]()
        while not times or sum(times) < least:
            start = time.perf_counter()
            self._generate(requests, new)
            times.append(time.perf_counter() - start)
        return median(times)

    def write_recording(self) -> None:
        from fa4opt.engines.recorder import recorder

        if recording := recorder():
            recording.write()

    def _generate(self, requests: Any, new: int, **more: Any) -> Any:
        from vllm import SamplingParams

        sampling = SamplingParams(
            temperature=0, max_tokens=new, ignore_eos=True, detokenize=False, **more
        )
        return self._llm.generate(requests, sampling, use_tqdm=False)


def _answer_calls(pipe: Connection, log: Path, variables: dict[str, str]) -> None:
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(_PRIVATE | variables)
    served = Served()
    try:
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(served, method)(*arguments))
    except Exception:
        traceback.print_exc()
        os._exit(1)  # vLLM's threads would keep the process alive, and its caller waiting


class Engine:
    def __init__(self, log: Path, variables: dict[str, str]) -> None:
        context = multiprocessing.get_context("spawn")
        self._log = log
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_answer_calls, args=(theirs, log, variables))
        self.process.start()
        theirs.close()

    def send(self, method: str, *arguments: Any) -> None:
        self._pipe.send((method, arguments))

    def answers_within(self, seconds: float) -> bool:
        return self._pipe.poll(seconds)

    def answer(self) -> Any:
        try:
            return self._pipe.recv()
        except EOFError:
            raise SystemExit(f"an engine stopped; {self._log} says why") from None

    def ask(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.answer()
