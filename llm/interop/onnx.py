"""Export to ONNX: the decoder is traced without its weights, which are then written one at a time."""

import logging
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from onnxscript import ir, optimizer
from torch import Tensor, nn

from llm.files import new_folder
from llm.interop.stored import StoredModel
from llm.kernels.experts import Routing, Shared
from llm.model.decoder import Decoder, Kernels

MODEL_FILE, WEIGHTS_FILE = "model.onnx", "model.onnx.data"
OPSET = 18


def export_onnx(stored: StoredModel, out: Path, dtype: torch.dtype) -> None:
    with new_folder(out, last=MODEL_FILE) as folder:
        stored.tokenizer.save(folder)
        model = _trace(stored)
        for weight in model.graph.initializers.values():
            if weight.const_value is None:
                _attach(stored, model.graph, weight, dtype)
        ir.save(model, folder / MODEL_FILE, external_data=WEIGHTS_FILE)


def _expert_by_expert(x_ND: Tensor, routing: Routing, gate_up: Tensor, down: Tensor, shared: Shared) -> Tensor:
    """ONNX has no grouped matmul, but lets shapes depend on the data. So each expert takes just its own tokens."""
    y_ND = shared(x_ND)
    for expert in range(len(gate_up)):
        tokens, choices = (routing.experts_NK == expert).nonzero(as_tuple=True)
        rows = x_ND.index_select(0, tokens) * routing.scores_NK[tokens, choices][:, None]
        gate, up = (rows @ gate_up[expert].T).chunk(2, dim=-1)
        y_ND = y_ND.index_add(0, tokens, (F.silu(gate) * up) @ down[expert].T)
    return y_ND


class _Logits(nn.Module):
    """The traced function. Padded rows of the vocabulary have no logits, so they cannot be generated."""

    def __init__(self, stored: StoredModel) -> None:
        super().__init__()
        self.decoder = Decoder(stored.config, Kernels(dispatch=_expert_by_expert))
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
        traced = torch.export.export(module, (example,), dynamic_shapes=sizes, strict=False)
        program = torch.onnx.export(
            traced, output_names=["logits"], dynamic_shapes=sizes, opset_version=OPSET, optimize=False, verbose=False
        )
    assert program is not None
    for name, _ in module.named_parameters():
        program.model.graph.initializers[name].const_value = None
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model


def _attach(stored: StoredModel, graph: ir.Graph, weight: ir.Value, dtype: torch.dtype) -> None:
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
