"""Trains a small Llama with fa4opt's attention and with PyTorch's, from the same seed.

    python tools/train_llama.py experiments/training.json

It needs a GPU. The model reads the bytes of Python's standard library, with float32 weights under
bf16 autocast. The result has the gradients' errors, each run's losses, and the time of a step.
"""

import argparse
import hashlib
import json
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import fa4opt

BATCH, LENGTH, STEPS, WARM_UP_STEPS, LEARNING_RATE = 2, 4096, 200, 20, 5e-4
TIMED_STEPS = 3
TIMED_ROUNDS = {LENGTH: 15, 4 * LENGTH: 3}  # by length. A short step's time varies with the host's
MODEL = {
    "vocab_size": 256,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": max(TIMED_ROUNDS),
    "use_cache": False,
}


class Run:
    def __init__(self, attention: str, deterministic: bool, text: torch.Tensor) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model = LlamaForCausalLM(LlamaConfig(**MODEL, attn_implementation=attention))
        self.deterministic, self.text, self.length = deterministic, text, LENGTH
        self.optimizer = torch.optim.AdamW(self.model.parameters(), LEARNING_RATE, fused=True)
        self.losses: list[torch.Tensor] = []

    def batch(self, step: int) -> torch.Tensor:
        starts = random.Random(step).sample(range(len(self.text) - self.length), BATCH)
        return torch.stack([self.text[start : start + self.length] for start in starts]).long()

    def backward(self, tokens: torch.Tensor, autocast: bool = True) -> torch.Tensor:
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        return loss.detach()

    def train(self, steps: int) -> None:
        with deterministic_algorithms(self.deterministic):
            for step in range(len(self.losses), len(self.losses) + steps):
                self.losses.append(self.backward(self.batch(step)))
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
                self.optimizer.param_groups[0]["lr"] = learning_rate(step)
                self.optimizer.step()

    def digest(self) -> str:
        weights = torch.cat([each.detach().flatten() for each in self.model.parameters()])
        return hashlib.sha256(weights.cpu().numpy().tobytes()).hexdigest()[:16]


def learning_rate(step: int) -> float:
    return LEARNING_RATE * min(1, (step + 1) / WARM_UP_STEPS)


@contextmanager
def deterministic_algorithms(on: bool) -> Iterator[None]:
    torch.use_deterministic_algorithms(on)
    yield
    torch.use_deterministic_algorithms(False)


def gradient_errors(runs: dict[str, Run]) -> dict[str, dict[str, float]]:
    """Each run's error over float32's norm, on the same weights: of all, and of attention's."""
    weights = runs["sdpa"].model.state_dict()
    tokens = runs["sdpa"].batch(-1)[:1]

    def gradients(run: Run, autocast: bool) -> dict[str, torch.Tensor]:
        run.model.load_state_dict(weights)
        with deterministic_algorithms(run.deterministic):
            run.backward(tokens, autocast)
        return {name: each.grad.clone() for name, each in run.model.named_parameters()}

    def error(mine: dict[str, torch.Tensor], part: str) -> float:
        names = [name for name in exact if part in name]
        wrong = sum(float((mine[name] - exact[name]).square().sum()) for name in names)
        return round((wrong / sum(float(exact[name].square().sum()) for name in names)) ** 0.5, 6)

    exact, errors = gradients(runs["sdpa"], autocast=False), {}
    for name, run in runs.items():
        mine = gradients(run, autocast=True)
        errors[name] = {"all": error(mine, "")}
        errors[name] |= {part: error(mine, part) for part in ("q_proj", "k_proj", "v_proj")}
    return errors


def step_times(runs: dict[str, Run], length: int, rounds: int) -> dict[str, list[float]]:
    """The milliseconds of a step in each round. A round takes the runs in a shuffled order."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for run in runs.values():
        run.length = length
    for _ in range(rounds):
        for name in random.sample([*runs], len(runs)):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            runs[name].train(1)
            start.record()
            runs[name].train(TIMED_STEPS)
            end.record()
            end.synchronize()
            samples[name].append(round(start.elapsed_time(end) / TIMED_STEPS, 2))
    return samples


def new_runs() -> dict[str, Run]:
    warnings.filterwarnings("error", "fa4opt")  # a call that is left to PyTorch would prove nothing
    files = sorted(Path(os.__file__).parent.glob("*.py"))
    data = bytearray(b"".join(file.read_bytes() for file in files))
    text = torch.frombuffer(data, dtype=torch.uint8).cuda()
    return {
        f"{attention}{', deterministic' if deterministic else ''}": Run(
            attention, deterministic, text
        )
        for deterministic in (False, True)
        for attention in ("sdpa", fa4opt.register_transformers())
    }


def learning(runs: dict[str, Run]) -> dict[str, Any]:
    result: dict[str, Any] = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    result |= {"model": MODEL, "batch": BATCH, "length": LENGTH}
    result["first_gradient_errors"] = gradient_errors(runs)
    trained = runs | {"fa4opt, deterministic, again": Run("fa4opt", True, runs["sdpa"].text)}
    for run in trained.values():
        run.train(STEPS)
    result["weights"] = {name: run.digest() for name, run in trained.items()}
    result["losses"] = {
        name: [round(float(loss), 4) for loss in run.losses] for name, run in trained.items()
    }
    return result | {"last_gradient_errors": gradient_errors(runs)}


def timing(runs: dict[str, Run]) -> dict[str, Any]:
    samples = {length: step_times(runs, length, count) for length, count in TIMED_ROUNDS.items()}
    medians = {
        length: {name: median(rounds) for name, rounds in each.items()}
        for length, each in samples.items()
    }
    return {"timed_on": torch.cuda.get_device_name(), "step_ms": medians, "rounds_ms": samples}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS then repeats its bits
    runs = new_runs()
    output.write_text(json.dumps(learning(runs) | timing(runs)) + "\n")


if __name__ == "__main__":
    main()
