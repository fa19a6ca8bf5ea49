"""The Triton kernel without a GPU: run in the interpreter, and compiled for an H100. test_kernels runs it on one."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")


def test_in_the_interpreter():
    # Triton reads the variable when a kernel is defined, so this takes a process of its own.
    subprocess.run([sys.executable, "-m", __name__], cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_it_compiles_for_sm_90(dtype):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from llm.kernels.softmax_triton import BLOCK, NUM_WARPS, softmax_kernel

    signature = {"logits": f"*{dtype}", "log_totals": "*fp32", "width": "constexpr", "BLOCK": "constexpr"}
    source = ASTSource(softmax_kernel, signature, {"width": 202048, "BLOCK": BLOCK})
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": NUM_WARPS})
    assert compiled.asm["cubin"] and "sm_90" in compiled.asm["ptx"]


if __name__ == "__main__":
    from llm.kernels.softmax_triton import softmax

    torch.manual_seed(0)
    # The interpreter truncates to BF16 where a GPU rounds, which costs one unit in the last place.
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.float16, 2**-10), (torch.bfloat16, 2**-7)):
        for width in (24, 4096, 9000):
            logits = (10 * torch.randn(3, width) + torch.tensor([[-200], [0], [200]])).to(dtype)
            logits[:, -5:] = -torch.inf
            expected = logits.float()
            probs = logits.clone()
            assert_close(softmax(probs), expected.logsumexp(-1, keepdim=True))
            assert_close(probs.float(), expected.softmax(-1), rtol=tolerance + 2e-5, atol=1e-7)
