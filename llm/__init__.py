"""Pretrain a Llama 4 decoder. `llm.load` opens the result."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from os import PathLike

    from llm.infer.language_model import LanguageModel


def load(model: str | PathLike[str], dtype: str | None = None, device: str | None = None) -> LanguageModel:
    """Open a run folder (at its latest checkpoint) or a checkpoint folder.

    `dtype` is "fp32" or "bf16". By default the model runs on the GPU in BF16 if there is one, else on the CPU in FP32.
    """
    from llm.infer.language_model import LanguageModel

    return LanguageModel.load(model, dtype, device)
