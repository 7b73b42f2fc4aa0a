"""The shipped configs inside Inductor's CUDA graphs."""

import time

import pytest
import torch
from cuda.bindings import driver

import fa4opt
from fa4opt.runtime import forward
from fa4opt.runtime.counters import Counters
from tests.gpu.test_attention import normal

pytestmark = pytest.mark.gpu


def test_counters_start_at_zero_and_add_no_node_to_a_graph():
    counters, graph = Counters(), torch.cuda.CUDAGraph()
    eager = counters.get(0, 5)
    with torch.cuda.graph(graph):
        captured = counters.get(0, 5).add_(1)
        stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        nodes = driver.cuGraphGetNodes(driver.cuStreamGetCaptureInfo(stream)[3])[2]
    graph.replay()
    graph.replay()
    assert (nodes, eager.tolist(), captured.tolist()) == (1, [0] * 5, [2] * 5)


def test_a_destroyed_graph_gives_its_counters_to_a_later_one():
    def captured():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            words = counters.get(0, 5).add_(0)
        graph.replay()
        return graph, words.data_ptr()

    counters = Counters()
    living = [captured() for _ in range(3)]
    addresses = set()
    for _ in range(40):
        addresses.add(captured()[1])
        torch.cuda.synchronize()
        time.sleep(0.02)  # a thread of the driver reports a graph's end, a little late
    assert len(addresses) <= 4
    assert len(addresses | {address for _, address in living}) == len(addresses) + 3


@torch.no_grad()
def test_reduce_overhead_runs_a_shipped_config():
    def model(q, k, v):
        return fa4opt.attention(fa4opt.attention(q, k, v, causal=True), k, v, causal=True)

    torch.compiler.reset()
    counts = torch._dynamo.utils.counters["inductor"]
    skips, compiled = counts["cudagraph_skips"], torch.compile(model, mode="reduce-overhead")
    for _ in range(4):  # Inductor warms up, records and then replays
        inputs = [normal(32, 1024, 16, 128) for _ in "qkv"]
        assert torch.equal(compiled(*inputs), model(*inputs))
    assert counts["cudagraph_skips"] == skips


@torch.no_grad()
def test_generate_works_with_a_static_cache(monkeypatch):
    from transformers import LlamaConfig, LlamaForCausalLM

    launched, launch = [], forward.once_for_layout
    monkeypatch.setattr(
        forward, "once_for_layout", lambda *given: launched.append(1) or launch(*given)
    )
    torch.manual_seed(0)
    torch.compiler.reset()
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 99}
    config = LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.06, eos_token_id=None)
    model = LlamaForCausalLM(config).to("cuda", torch.bfloat16).eval()
    model.set_attn_implementation(fa4opt.register_transformers())
    options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    prompt = torch.randint(99, (2, 200), device="cuda")
    result = model.generate(prompt, cache_implementation="static", do_sample=False, **options)
    assert launched

    model.set_attn_implementation("eager")
    ours, eager = torch.stack(result.logits, 1), model(result.sequences).logits[:, 199:-1].float()
    assert (ours - eager).norm() < 0.03 * eager.norm()
