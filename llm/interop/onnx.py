"""Export to ONNX: the decoder is traced without its weights, which are then written one at a time."""

import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from onnxscript import ir, opset18, optimizer
from torch import Tensor, nn

from llm.errors import UserError
from llm.files import new_folder
from llm.interop.prompts import save_tokenizer
from llm.interop.stored import StoredModel
from llm.kernels.experts import Routing, Shared, run_experts, scored_rows, sum_choices
from llm.model.decoder import Decoder, Kernels

MODEL_FILE, WEIGHTS_FILE = "model.onnx", "model.onnx.data"
op: Any = opset18  # its annotations describe arrays, not the values of a graph


def export_onnx(stored: StoredModel, out: Path, dtype: torch.dtype) -> None:
    if stored.config.vision:
        raise UserError("An ONNX export cannot hold model.vision. Export with --format hf.")
    with new_folder(out, last=MODEL_FILE) as folder:
        save_tokenizer(stored.tokenizer, stored.chat_templates, folder)
        model = _trace(stored)
        for weight in model.graph.initializers.values():
            if weight.const_value is None:
                _attach(stored, model.graph, weight, dtype)
        ir.save(model, folder / MODEL_FILE, external_data=WEIGHTS_FILE)


def _dispatch(x_ND: Tensor, routing: Routing, gate_up: Tensor, down: Tensor, shared: Shared) -> Tensor:
    """The grouped dispatcher without its padding, which ONNX does not need."""
    order = routing.experts_NK.flatten().argsort()
    rows = run_experts(scored_rows(x_ND, routing)[order], gate_up, down, routing.counts_E.cumsum(0))
    return shared(x_ND) + sum_choices(rows[order.argsort()], routing)


def _grouped_linear(rows: ir.Value, weight: Any, ends_E: ir.Value) -> ir.Value:
    """ONNX has no grouped matmul, but its shapes may depend on the data. So each expert takes just its own rows."""
    start = first_axis = op.Constant(value_ints=[0])
    products = []
    for expert in range(weight.shape[0]):
        end = op.Gather(ends_E, op.Constant(value_ints=[expert]))
        matrix = op.Gather(weight, op.Constant(value_int=expert))
        products.append(op.Gemm(op.Slice(rows, start, end, first_axis), matrix, transB=1))
        start = end
    return op.Concat(*products, axis=0)


class _Logits(nn.Module):
    """The traced function. Padded rows of the vocabulary have no logits, so they cannot be generated."""

    def __init__(self, stored: StoredModel) -> None:
        super().__init__()
        self.decoder = Decoder(stored.config, Kernels(dispatch=_dispatch))
        self.vocab_size = stored.tokenizer.vocab_size

    def forward(self, input_ids: Tensor) -> Tensor:
        # Left to count them itself, attention takes a remainder by the length, which the exporter cannot translate.
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        return self.decoder.logits(input_ids, positions)[..., : self.vocab_size]


def _trace(stored: StoredModel) -> ir.Model:
    """The graph, in which the weights have no values."""
    with torch.device("meta"):
        module, example = _Logits(stored).eval().requires_grad_(False), torch.zeros(2, 3, dtype=torch.int64)
    # Traced here, a size that became fixed is an error. The exporter would fall back to a graph for that size alone.
    sizes = [{0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}]
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)  # it misses torchvision
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        traced = torch.export.export(
            module, (example,), dynamic_shapes=sizes, strict=False, prefer_deferred_runtime_asserts_over_guards=True
        )
        program = torch.onnx.export(
            traced,
            output_names=["logits"],
            dynamic_shapes=sizes,
            opset_version=op.version,
            custom_translation_table={torch.ops.llm.grouped_linear.default: _grouped_linear},
            optimize=False,
            verbose=False,
        )
    assert program is not None
    for name, _ in module.named_parameters():
        program.model.graph.initializers[name].const_value = None
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model


def _attach(stored: StoredModel, graph: ir.Graph, weight: Any, dtype: torch.dtype) -> None:
    """Give a weight the means to read itself when it is saved."""
    name, shape = weight.name.removeprefix("decoder."), weight.shape.numpy()

    def read() -> ir.TensorProtocol:
        return ir.tensor(stored.read(name, torch.empty(shape, dtype=dtype)))

    if dtype == torch.bfloat16:  # onnxruntime has few BF16 kernels, so only the file is smaller
        cast = ir.node("Cast", [weight], {"to": ir.DataType.FLOAT})
        weight.replace_all_uses_with(cast.outputs[0])
        cast.replace_input_with(0, weight)
        graph.insert_before(graph[0], cast)
        weight.dtype = ir.DataType.BFLOAT16
    weight.const_value = ir.LazyTensor(read, weight.dtype, weight.shape, name=weight.name)
