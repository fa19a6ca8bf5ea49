"""Pretrain a Llama 4 decoder. `llm.load` opens the result."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from os import PathLike

    from llm.infer.language_model import LanguageModel


def load(
    model: str | PathLike[str],
    dtype: str | None = None,
    device: str | None = None,
    quantize: str | None = None,
    compile: bool | None = None,
) -> LanguageModel:
    """Open a run folder (at its latest checkpoint), a checkpoint folder, or a transformers folder or Hub name.

    `dtype` is "fp32" or "bf16". By default the model runs on the GPU in BF16 if there is one, else on the CPU in FP32.
    `quantize` is "int8" or "int4", and makes BF16 the default. `compile` says whether to compile the decoding step; by
    default that happens on a GPU, once the model has generated enough to gain from it.
    """
    from llm.infer.language_model import LanguageModel

    return LanguageModel.load(model, dtype, device, quantize, compile)
