"""Masked batches in Transformers run on the kernels, and match its eager attention."""

import subprocess
import sys
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import create_masks_for_vision_model

import fa4opt
from fa4opt import flash
from fa4opt.huggingface import attention as huggingface
from tests import tiny_models

pytestmark = pytest.mark.gpu

LENGTH, WINDOW = 300, 100
# gpt-oss has its experts chosen by rank, which rounding can change, so here it uses them all.
SIZES = {"head_dim": 64, "max_position_embeddings": 131072}
MODELS = {
    "llama": SIZES,
    "gemma2": SIZES | {"sliding_window": WINDOW, "query_pre_attn_scalar": 64},
    "gpt_oss": SIZES | {"sliding_window": WINDOW, "num_experts_per_tok": 4},
}
CASES = [(name, "left") for name in MODELS] + [("llama", "right"), ("llama", "packed")]
CASES += [("llama", "positions"), ("llama", "starts"), ("gemma2", "starts"), ("gemma2", "right")]


def masked_inputs(kind):
    """The model's arguments, and which places hold a real token."""
    places = torch.arange(LENGTH, device="cuda").expand(3, -1)
    if kind == "packed":
        return {"position_ids": places % 170, "use_cache": False}, places >= 0
    if kind in ("positions", "starts"):
        starts = (places.flatten() % 170 == 0).nonzero()[:, 0].tolist()
        starts = torch.tensor([*starts, places.numel()], device="cuda")
        stated = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts} if kind == "starts" else {}
        return {"position_ids": places % 170} | stated, places >= 0
    real = places < torch.tensor([[LENGTH], [131], [7]], device="cuda")
    real = real.flip(1) if kind == "left" else real
    return {"attention_mask": real.long()}, real


def pair(model_type="llama", kind="causal", **more):
    """Eager attention in float32, and ours in bf16."""
    config_class = tiny_models.CONFIG_MAPPING[model_type]
    settings = tiny_models.small_settings(config_class) | MODELS.get(model_type, {}) | more
    eager, ours = (
        tiny_models.build(kind, config_class(**settings), name).cuda()
        for name in ("eager", fa4opt.register_transformers())
    )
    return eager, ours.bfloat16()


def random_tokens(*size):
    return torch.randint(3, tiny_models.VOCABULARY, size, device="cuda")


def assert_near(mine, truth):
    assert (mine.float() - truth).norm() < 0.04 * truth.norm()


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    """Under the compiler no warning says that a call went to PyTorch."""
    monkeypatch.setattr("transformers.integrations.sdpa_attention.sdpa_attention_forward", None)
    monkeypatch.setattr(huggingface, "written_out", None)
    torch.compiler.reset()


@pytest.mark.parametrize(("model_type", "kind"), CASES)
@torch.no_grad()
def test_a_masked_batch_takes_no_fallback_and_matches_eager(model_type, kind, monkeypatch):
    (eager, ours), tokens = pair(model_type), random_tokens(3, LENGTH)
    inputs, real = masked_inputs(kind)
    varlen = Mock(wraps=flash.flash_attn_varlen_func)
    monkeypatch.setattr(flash, "flash_attn_varlen_func", varlen)
    mine = ours(tokens, **inputs).logits[real]
    assert varlen.call_count >= ours.config.num_hidden_layers

    inputs["use_cache"] = False  # only then does eager attention keep documents apart
    truth = eager(tokens, **inputs).logits[real]
    theirs = eager.bfloat16()(tokens, **inputs).logits[real]
    error, allowed = (((each - truth).norm() / truth.norm()).item() for each in (mine, theirs))
    print(f"{model_type}, {kind}: error {error:.4f}, eager in bf16 {allowed:.4f}")
    assert error < 1.25 * allowed < 0.1


def in_a_graph(model, inputs):
    """Captures a call. Returns a function that replays it with other values."""
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        model(**inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            result = model(**inputs)
    torch.cuda.synchronize()

    def replay(**others):
        for name, value in others.items():
            if torch.is_tensor(value):
                inputs[name].copy_(value)
        graph.replay()
        return result

    return replay


def packed(lengths, **marks):
    documents, batch = tiny_models.packed(lengths, "cuda", **marks)
    unused = ("labels", "max_length_q", "max_length_k")
    return documents, {name: each for name, each in batch.items() if name not in unused}


@pytest.mark.parametrize("marks", ["starts", "positions"])
@pytest.mark.parametrize("how", ["compiled", "captured"])
@torch.no_grad()
def test_packed_documents_are_alone_in_a_graph(how, marks):
    eager, ours = pair(num_hidden_layers=2)
    stated = {"return_flash_attn_kwargs": marks == "starts"}
    more = {"use_cache": marks == "starts"}
    if how == "compiled":
        run = torch.compile(ours, fullgraph=True)
    else:
        run = in_a_graph(ours, packed([100, 100, 100], **stated)[1] | more)
    for lengths in ([170, 1, 129], [5, 290, 5]):
        documents, batch = packed(lengths, **stated)
        assert_near(run(**batch, **more).logits, torch.cat([eager(d).logits for d in documents], 1))


def run_unstated_documents():
    """With a cache, only positions mark them. The first call has one document, and is taken."""
    _, ours = pair(num_hidden_layers=1)
    with torch.no_grad():
        replay = in_a_graph(ours, packed([LENGTH])[1])
        print("one document:", bool(replay().logits.isfinite().all()), flush=True)
        print("two documents:", bool(replay(**packed([170, 130])[1]).logits.isfinite().all()))


def test_documents_that_a_graph_cannot_keep_apart_trip_an_assertion():
    """It ends the CUDA context, so it is tried in a process of its own."""
    code = f"from {__name__} import run_unstated_documents as run; run()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    said = done.stdout + done.stderr
    assert done.returncode and done.stdout.startswith("one document: True"), said
    assert "two documents:" not in done.stdout
    assert "packed documents need `cu_seq_lens_q`" in said


@pytest.mark.parametrize("how", ["compiled", "captured"])
def test_a_padded_batch_runs_in_a_graph_with_any_padding(how):
    (eager, ours), tokens = pair(num_hidden_layers=2), random_tokens(3, LENGTH)
    inputs = {"input_ids": tokens, "use_cache": False}
    if how == "compiled":
        run = torch.compile(ours, fullgraph=True)
    else:
        run = in_a_graph(ours.requires_grad_(False), inputs | masked_inputs("left")[0])
    for kind in ("right", "left"):
        padding, real = masked_inputs(kind)
        rows = real | (kind == "right")
        results = [model(**inputs, **padding).logits[rows] for model in (run, eager)]
        assert_near(*results)
        if how == "compiled":
            weights = [model.model.layers[0].self_attn.k_proj.weight for model in (ours, eager)]
            pairs = zip(results, weights, strict=True)
            assert_near(*(torch.autograd.grad(out.square().sum(), w)[0] for out, w in pairs))


@torch.no_grad()
def test_generation_from_a_static_cache_compiles_with_our_kernels():
    (eager, ours), tokens = pair(num_hidden_layers=2), random_tokens(3, LENGTH)
    padding = masked_inputs("left")[0]["attention_mask"]
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "cache_implementation": "static"}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    found = ours.generate(tokens, attention_mask=padding, **options)
    assert hasattr(ours, "_compiled_call")
    padding = torch.nn.functional.pad(padding, (0, 5), value=1)
    truth = eager(found.sequences, padding, (padding.cumsum(1) - 1).clamp(min=0)).logits
    assert_near(torch.stack(found.logits, 1), truth[:, LENGTH - 1 : -1])


@torch.no_grad()
def test_an_encoder_with_a_two_sided_window_matches_eager():
    sizes = {"hidden_size": 256, "local_attention": 2 * WINDOW, "max_position_embeddings": 512}
    models, tokens = pair("modernbert", "encoder", **sizes), random_tokens(3, LENGTH)
    padding, real = masked_inputs("right")
    assert_near(*(model(tokens, **padding)[0][real] for model in reversed(models)))


@pytest.mark.parametrize("how", ["eager", "captured"])
@torch.no_grad()
def test_gemma_s_images_match_eager(how):
    settings = SIZES | {"sliding_window": WINDOW, "query_pre_attn_scalar": 64}
    settings["layer_types"] = ["sliding_attention", "full_attention"] * 2
    models, tokens = pair("gemma3_text", **settings), random_tokens(3, LENGTH)
    images = torch.arange(LENGTH, device="cuda").expand(3, -1) // 60
    images = images.where(images % 2 == 1, -1)

    def run(model, images):
        given = model.config, model.model.embed_tokens(tokens), None, None, None
        masks = create_masks_for_vision_model(*given, images)
        return model(tokens, attention_mask=masks, use_cache=False).logits

    ours = partial(run, models[1])
    if how == "captured":
        ours = in_a_graph(ours, {"images": images.flip(1)})
    assert_near(ours(images=images), run(models[0], images))


@pytest.mark.parametrize("kind", ["gaps", "written", "compiled"])
def test_a_mask_that_is_no_set_of_requests_trains_on_the_kernels(kind):
    models, tokens = pair("gemma2", num_hidden_layers=2), random_tokens(3, LENGTH)
    places = torch.arange(LENGTH, device="cuda")
    mask = rows = ((places % 70 < 60) | (places < 70)).expand(3, -1)
    if kind != "gaps":
        mask = (torch.rand(1, 1, LENGTH, LENGTH, device="cuda") < 0.3) | (places == 0)
    results = []
    for model in reversed(models):
        run, given = model, mask
        if kind == "compiled" and not results:
            run = torch.compile(model, fullgraph=True, backend="aot_eager")
        elif kind != "gaps" and results:  # eager attention adds its mask
            given = torch.where(mask, 0.0, -torch.inf)
        out = run(tokens, given, use_cache=False).logits[rows]
        weight = model.model.layers[0].self_attn.k_proj.weight
        results.append((out, *torch.autograd.grad(out.square().sum(), weight)))
    for mine, truth in zip(*results, strict=True):
        assert_near(mine, truth)


def test_a_padded_batch_trains_in_memory_that_is_linear_in_its_length():
    _, ours = pair(num_hidden_layers=2)
    peaks = []
    for length in (2**14, 2**15, 2**16):
        tokens = random_tokens(2, length)
        real = torch.arange(length, device="cuda") < torch.tensor([[length], [length // 3]]).cuda()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        ours(tokens, real, labels=tokens.where(real, -100), use_cache=False).loss.backward()
        peaks.append((torch.cuda.max_memory_allocated() - before) / 2**20)
    print("MiB at 16,384, 32,768 and 65,536 tokens a row:", [round(each) for each in peaks])
    # The middle length splits no backward tile, and so lacks the others' scratch for that.
    assert peaks[1] < 2.1 * peaks[0] and peaks[2] < 4.2 * peaks[0] and peaks[2] < 2**32 / 2**20
    assert all(weight.grad.isfinite().all() for weight in ours.parameters())
