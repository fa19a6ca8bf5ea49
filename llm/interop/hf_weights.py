"""Reading boxes of our tensors from a transformers folder. Its files are mapped, so only those boxes leave the disk."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from llm.checkpoint.tensors import Reader
from llm.errors import Damaged, UserError
from llm.interop.names import Naming
from llm.interop.stored import INDEX, WEIGHTS_FILE, TransformersModel
from llm.parallel.pieces import box_slices

FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class TransformersReader(Reader):
    def __init__(self, model: TransformersModel) -> None:
        self._model, self._naming = model, Naming(model.fields["model_type"], model.config)
        # Like transformers, this prefers a single file to an index.
        index = {} if (model.folder / WEIGHTS_FILE).is_file() else model.read_json(INDEX)
        self._files: dict[str, str] = index.get("weight_map", {})
        if not self._files:
            if not model.fetch(WEIGHTS_FILE).is_file():
                raise UserError(
                    f"{model.name} holds no {WEIGHTS_FILE}. Pickled weights can run code and are not read: "
                    "load the model in transformers, and save it again."
                )
            with self._open(WEIGHTS_FILE) as file:
                self._files = dict.fromkeys(file.keys(), WEIGHTS_FILE)

    def _fill_box(self, name: str, shape: tuple[int, ...], offset: tuple[int, ...], box: Tensor) -> None:
        key = self._naming.name(name)
        where = box_slices(offset, box.shape)
        keys = [key]
        if name == "embedding.weight" and self._model.config.tie_embeddings:  # it may be under either name, or both
            keys = [either for either in (key, self._naming.name("head.weight")) if either in self._files] or keys
        first, *others = (self._naming.ours(name, self._tensor(name, key, shape), where) for key in keys)
        if not all(torch.equal(first, other) for other in others):
            raise UserError(f"{self._model.name} has tie_word_embeddings, but {' and '.join(keys)} differ. Unset it.")
        box.copy_(first)

    def _tensor(self, name: str, key: str, shape: tuple[int, ...]) -> Tensor:
        source = self._model.name
        if key not in self._files:
            raise UserError(f"{source} is incomplete: it lacks {key}.")
        with self._open(self._files[key]) as file:
            if key not in file.keys():  # noqa: SIM118
                raise UserError(f"{source} is incomplete: {self._files[key]} lacks {key}.")
            tensor = file.get_tensor(key)
        if tensor.ndim != len(shape) or self._naming.turned(name, tensor).shape != shape:
            raise UserError(f"{source} does not fit its config.json: {key} has the shape {list(tensor.shape)}.")
        if tensor.dtype not in FLOATS:
            raise UserError(f"{source} is quantized: {key} is {tensor.dtype}. Use the unquantized model.")
        return tensor

    def _open(self, name: str) -> safe_open:
        path = self._model.fetch(Path(name).name)
        try:
            return safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise Damaged(f"{path} cannot be read: {error}. Restore it from a copy.") from None
