"""The real GPU worker on a pretend card, to test the code around it with no GPU.

Its kernel is attention on the CPU, and its clock and its energy counter follow a script. Nothing
that it reports is a measurement.
"""

import json
import os
import random
import time
from contextlib import nullcontext
from hashlib import sha256
from types import SimpleNamespace

WATTS = 500


def script_ms(config):
    return 0.1 / (1.2 if config["overlap"] else 1) / (1.1 if config["tile_n"] == 128 else 1)


def install(monkeypatch, cards=("Pretend H100",), **script):
    """`script` may have `others` (processes on the card), and configs that `crash` or `hang`."""
    from fa4opt.build.artifact import MANIFEST, Artifact, Manifest
    from fa4opt.build.builder import Builder
    from fa4opt.device.gpu import Gpu

    def compile_nothing(builder, kernel, parameters, folder):
        code = sha256(repr(parameters).encode()).hexdigest()
        sizes = {"code_sha256": code, "host_sha256": "", "registers": 0, "spill_bytes": 0}
        manifest = Manifest(arch=builder.arch, toolchain="", parameters=parameters, **sizes)
        manifest.write(folder / MANIFEST)
        return Artifact(folder=folder, manifest=manifest)

    monkeypatch.setattr(Builder, "_compile", compile_nothing)
    monkeypatch.setattr(Gpu, "worker_module", "tests.pretend")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(cards))
    monkeypatch.setenv("PRETEND", json.dumps(script))


class Card:
    def __init__(self):
        self.ms = 0.0  # the card's clock
        self.queued_until = 0.0  # work that was submitted runs until then
        self.capturing = None

    def spend(self, ms):
        if self.capturing is None:
            self.queued_until += ms * random.uniform(0.9995, 1.0005)
        else:
            self.capturing.append(ms)

    def capture(self, run, times=1, shared=False):
        self.capturing = []
        for _ in range(times):
            run()
        ms, self.capturing = sum(self.capturing), None
        return SimpleNamespace(replay=lambda: self.spend(ms))

    def sleep(self, seconds):
        self.ms = min(self.queued_until, self.ms + 1000 * seconds)

    def synchronize(self):
        self.ms = self.queued_until

    def event(self, **_):
        event = SimpleNamespace(synchronize=self.synchronize, query=lambda: False)
        event.record = lambda: setattr(event, "ms", self.queued_until)
        event.elapsed_time = lambda later: later.ms - event.ms
        return event


def pretend_card():
    """Make torch, NVML and the timers of this process see the pretend card."""
    import pynvml
    import torch

    from fa4opt.worker import batches, timing

    torch.set_num_threads(1)
    random.seed(0)  # for the jitter and the order of rounds, so that verdicts near the floor repeat
    card, script = Card(), json.loads(os.environ["PRETEND"])
    names = [*filter(None, os.environ["CUDA_VISIBLE_DEVICES"].split(","))]
    sizes = {"major": 9, "minor": 0, "multi_processor_count": 132, "uuid": 0}
    vars(torch.cuda).update(
        is_available=lambda: bool(names),
        device_count=lambda: len(names),
        get_device_properties=lambda _: SimpleNamespace(name=names[0], **sizes),
        memory_allocated=lambda: 0,
        mem_get_info=lambda: (2**36, 2**36),
        synchronize=card.synchronize,
        Event=card.event,
        _sleep=lambda _: None,
        current_stream=lambda: SimpleNamespace(query=lambda: card.ms >= card.queued_until),
    )
    vars(pynvml).update(
        nvmlInit=nullcontext,
        nvmlSystemGetDriverVersion=lambda: "pretend",
        nvmlDeviceGetHandleByUUID=str,
        nvmlDeviceGetClockInfo=lambda *_: 1000,
        nvmlDeviceGetPowerUsage=lambda _: 1000 * WATTS,
        nvmlDeviceGetCurrentClocksEventReasons=lambda _: 0,
        nvmlDeviceGetTotalEnergyConsumption=lambda _: WATTS * (card.ms // 100 * 100),
        nvmlDeviceGetComputeRunningProcesses=lambda _: [0] * (1 + script.get("others", 0)),
    )
    timing.as_graph = batches.as_graph = card.capture
    batches.FLUSH_BYTES = 4
    timing.time = SimpleNamespace(sleep=card.sleep, perf_counter=lambda: card.ms / 1000)
    return card, script


def main():
    import torch

    from fa4opt.core.remote import serve
    from fa4opt.worker import peers
    from fa4opt.worker import server as worker
    from fa4opt.workloads.cases import AttentionCase
    from fa4opt.workloads.dense import Shape

    card, script = pretend_card()
    on_device = AttentionCase.problem
    AttentionCase.problem = lambda case, seed, _: on_device(case, seed, "cpu")
    Shape.hard_cases = lambda *_: []

    def attend(q, k, v, scale):
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * scale
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.float()), scores.logsumexp(-1)

    def bind(_, sent, workload):
        def launch(q, k, v, out, lse, scale):
            card.spend(script_ms(sent["config"]))
            if "crash" in script and script["crash"].items() <= sent["config"].items():
                os._exit(1)
            if "hang" in script and script["hang"].items() <= sent["config"].items():
                time.sleep(60)
            if card.capturing is None:
                result, sums = attend(q, k, v, scale)
                out.copy_(result)
                if lse is not None:
                    lse.copy_(sums)

        return launch

    def peer(ms):
        def made(shape, q, k, v):
            result = attend(q, k, v, shape.head_dim**-0.5)[0]
            return lambda: card.spend(ms) or result, "pretend"

        return made

    worker.Worker._bind = bind
    peers.MODES.pop("upstream")
    peers.BY_NAME.update(upstream=peer(0.09), cudnn=peer(0.05))
    serve(worker.Worker())


if __name__ == "__main__":
    main()
