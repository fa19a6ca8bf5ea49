import weakref

import pytest
import torch
from torch.testing import assert_close

import llm
from llm.errors import UserError
from llm.infer.frozen import FrozenDecoder, balance
from llm.kernels.matrices import Int4, Int8, fit_int4
from tests.support import random_model, relative_error

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ERRORS = {Int8: 0.015, Int4: 0.1}


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", ERRORS)
@pytest.mark.parametrize("shape", [(128, 256), (83, 40), (1100, 72)])
def test_a_product_is_close_for_any_shape_and_any_expert(kind, shape, dtype, device):
    weight = normal(3, *shape).to(device, dtype)
    weight[:, 5] = 0
    alone, stacked = kind(weight[2]), kind(weight)
    assert relative_error(alone.weight, weight[2]) < ERRORS[kind]
    for rows in (1, 5, 70):
        x = normal(rows, shape[1]).to(weight)
        out = alone(x)
        assert out.dtype == dtype and relative_error(out, x @ weight[2].T) < ERRORS[kind]
        for expert in (2, torch.tensor([2], device=device)):
            assert_close(stacked(x, expert), out)


@pytest.mark.parametrize(("kind", "share"), [(Int8, 0.51), (Int4, 0.32)])
def test_the_size_beside_bf16(kind, share):
    weight = normal(4, 64, 576).bfloat16()
    assert sum(part.nbytes for part in kind(weight).buffers()) < share * weight.nbytes


def test_int4_rounds_more_closely_than_q4_0():
    gguf = pytest.importorskip("gguf")
    weight, kind = normal(64, 256), gguf.GGMLQuantizationType.Q4_0
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert relative_error(Int4(weight).weight, weight) < 0.9 * relative_error(theirs, weight)


def test_balancing_guards_a_loud_channel_and_leaves_dead_ones():
    gate, up, down = normal(3, 64, 64)
    gate[7], up[7], up[8], up[9], down[:, 9] = 4 * gate[7], 4 * up[7], 0, 0, 0
    assert balance(gate, up, down, torch.ones(64)).tolist() == [1] * 7 + [4] + [1] * 56


def test_a_constant_group_is_kept():
    levels, groups = fit_int4(torch.full((1, 32), 0.75))
    assert ((levels - 8.0) * groups[..., 0] + groups[..., 1]).unique().tolist() == [0.75]


def test_loading_never_holds_the_unquantized_model():
    model, read = random_model({"model.tie_embeddings": True}), weakref.WeakValueDictionary()

    def fill(name, out):
        assert len(read) <= 3  # the matrices of one SwiGLU, or of one attention
        if out.ndim > 1 and "router" not in name:
            read[name] = out
        return out.copy_(model.get_parameter(name).data)

    small = FrozenDecoder(model.config, fill, torch.empty(0), Int8)
    assert not read and small.head.packed is small.embedding.packed
    assert small.layers["1"].ffn.experts.down.packed.dtype == torch.int8


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("quantize", "dtype", "error"), [("int8", None, 0.03), ("int4", None, 0.1), ("int4", "fp32", 0.1)]
)
def test_a_trained_model_survives(trained, quantize, dtype, error, device):
    exact, small = llm.load(trained, "fp32", device), llm.load(trained, dtype, device, quantize)
    ids = [exact.encode("Document 7.\nThe river keeps its own counsel")]
    assert 0 < relative_error(small.logits(ids), exact.logits(ids)) < error
    assert "river" in "".join(small.generate(["Document 7.\n", ""], max_tokens=80, seed=0)).lower()


def test_unknown_settings_are_refused(trained):
    for setting in ({"quantize": "int3"}, {"dtype": "fp8"}, {"device": "abacus"}):
        with pytest.raises(UserError, match="must be"):
            llm.load(trained, **setting)
    for device in ("cuda:99", "xla", "meta"):
        with pytest.raises(UserError, match="no GPU"):
            llm.load(trained, device=device)
