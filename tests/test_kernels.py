"""Each fast kernel against its plain reference, gradients included."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from llm.data.batches import IGNORE
from llm.kernels import attention, experts, loss
from llm.parallel.device import supports
from tests.support import random_batch, relative_error

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DTYPES = [torch.float32, torch.bfloat16]


def assert_same(fast, reference, inputs, dtype, device):
    """`fast` runs in `dtype`; the reference takes the same rounded inputs in FP32."""
    results = []
    for function, compute in ((fast, dtype), (reference, torch.float32)):
        leaves = [x.to(dtype).to(device, compute, copy=True).requires_grad_() for x in inputs]
        out = function(*leaves)
        weights = torch.linspace(0.5, 2, out.numel(), device=device).sin().view(out.shape)
        results.append([out, *torch.autograd.grad((out * weights).sum(), leaves)])
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < (2e-5 if dtype == torch.float32 else 2e-2)


def qkv(length):
    torch.manual_seed(0)
    return [torch.randn(2, length, heads, 32) for heads in (6, 2, 2)]


def document_positions(length, device="cpu"):
    return torch.from_numpy(random_batch(2, length, documents=True).positions_BT).to(device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("documents", [False, True])
@pytest.mark.parametrize(("length", "chunk"), [(1, None), (37, 8), (256, 64), (300, None), (300, 200)])
@pytest.mark.parametrize("name", ["fused", "blocked"])
def test_attention(name, length, chunk, documents, dtype, device):
    reach = attention.make_reach(chunk, document_positions(length, device) if documents else None)
    core = attention.CORES[name]
    if length == 1:  # a lone token's query and key have no gradient to compare
        q, k, v = (x.to(device, dtype) for x in qkv(1))
        assert_close(core(q, k, v, reach), v.repeat_interleave(3, dim=2))
    else:
        assert_same(lambda *x: core(*x, reach), lambda *x: attention.reference(*x, reach), qkv(length), dtype, device)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16])
@pytest.mark.parametrize("name", ["fused", "reference"])
def test_a_gpu_never_stores_all_scores(name, dtype):
    if dtype == torch.bfloat16 and not supports(torch.device("cuda"), "bf16"):
        pytest.skip("this GPU has no bf16")
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):  # it raises if neither serves
        out = attention.CORES[name](*(x.to("cuda", dtype) for x in qkv(300)), attention.Reach(200))
    assert relative_error(out.cpu(), attention.reference(*qkv(300), attention.Reach(200))) < 2e-2


@pytest.mark.parametrize(("length", "chunk"), [(37, 8), (700, None), (1024, 300)])
def test_flex_block_lists_describe_exactly_the_mask(length, chunk):
    from torch.nn.attention.flex_attention import create_mask

    reach = attention.make_reach(chunk, document_positions(length), flex=True)
    blocks, size = reach.blocks, attention.FLEX_BLOCK

    def tokens(counts, indices):
        listed = torch.arange(indices.shape[-1]) < counts[..., None]
        dense = torch.zeros_like(listed).scatter(-1, indices.long(), listed)
        return dense.repeat_interleave(size, -1).repeat_interleave(size, -2)[..., :length, :length]

    partial = tokens(blocks.kv_num_blocks, blocks.kv_indices)
    full = tokens(blocks.full_kv_num_blocks, blocks.full_kv_indices)
    seen = full | (partial & create_mask(blocks.mask_mod, 2, 1, length, length, "cpu"))
    assert not (partial & full).any()
    assert torch.equal(seen[:, 0], attention._visible(reach, 0, length, torch.device("cpu")))


def test_flex_forward_on_the_cpu():
    reach = attention.make_reach(200, document_positions(384), flex=True)
    assert_close(attention.fused(*qkv(384), reach), attention.reference(*qkv(384), reach), rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("length", "chunk"), [(300, None), (1024, 300)])
def test_flex(length, chunk, dtype):
    reach = attention.make_reach(chunk, document_positions(length, "cuda"), flex=True)
    assert_same(
        lambda *x: attention.fused(*x, reach), lambda *x: attention.reference(*x, reach), qkv(length), dtype, "cuda"
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("steps", [1, 1000])
@pytest.mark.parametrize(("count", "top_k", "used"), [(1, 1, 5), (101, 1, 5), (101, 2, 5), (64, 1, 1), (50, 2, 3)])
def test_experts(count, top_k, used, steps, dtype, device, monkeypatch):
    monkeypatch.setattr(experts, "CPU_GROUP_STEPS", steps)
    torch.manual_seed(0)
    chosen = torch.randperm(5)[torch.rand(count, used).topk(top_k).indices].to(device)
    counts = chosen.flatten().bincount(minlength=5)
    inputs = [torch.randn(count, 24), torch.rand(count, top_k), torch.randn(5, 80, 24) / 5, torch.randn(5, 24, 40) / 6]

    def routed(dispatch):
        return lambda x, scores, *weights: dispatch(x, experts.Routing(chosen, scores, counts), *weights, torch.sin)

    assert_same(routed(experts.grouped), routed(experts.reference), inputs, dtype, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("vocab_size", "compiled"), [(301, False), (320, False), (301, True)])
def test_loss(vocab_size, compiled, dtype, device):
    torch.manual_seed(0)
    targets = torch.randint(vocab_size, (150,)).masked_fill(torch.rand(150) < 0.2, IGNORE).to(device)
    chunked = loss.ChunkedLoss(loss.choose_softmax(torch.device(device), compiled), chunk_tokens=50 if compiled else 64)
    inputs = [torch.randn(150, 24), torch.randn(vocab_size, 24) / 3]
    assert_same(lambda *x: chunked(*x, targets), lambda *x: loss.reference(*x, targets), inputs, dtype, device)


def test_the_bf16_loss_is_summed_in_fp32_and_holds_one_chunk():
    torch.manual_seed(0)
    hidden, head = torch.randn(8192, 8).bfloat16().requires_grad_(), (torch.randn(1000, 8) / 3).bfloat16()
    targets = torch.randint(1000, (8192,))
    with torch.profiler.profile(profile_memory=True) as profile:
        total = loss.ChunkedLoss("plain", 128)(hidden, head, targets)
        total.backward()
    assert_close(total, loss.reference(hidden.float(), head.float(), targets), rtol=1e-4, atol=0)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 8192 * 1000 / 8
