"""The image tower in `Llama4ForConditionalGeneration`: its names, its settings and its processor. Needs no torch."""

from typing import Any

from llm.config.schema import VisionConfig
from llm.data.images import markers
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError

PROCESSOR, IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"

# Where its names differ from the decoder's.
TOWER_PARTS = {
    "encoder": "vision_model",
    "patches": "patch_embedding.linear",
    "position_embedding": "positional_embedding_vlm",
    "first_norm": "layernorm_pre",
    "last_norm": "layernorm_post",
    "layers": "model.layers",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
    "adapter_in": "vision_model.vision_adapter.mlp.fc1",
    "adapter_out": "vision_model.vision_adapter.mlp.fc2",
    "projector": "multi_modal_projector.linear_1",
}
_SETTINGS = {
    "dim": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "adapter_dim": "projector_input_dim",
    "tile_size": "image_size",
    "patch_size": "patch_size",
}
# What transformers takes for a field that is left out.
_DEFAULTS: dict[str, Any] = {
    "hidden_size": 768,
    "num_hidden_layers": 34,
    "num_attention_heads": 16,
    "intermediate_size": 5632,
    "image_size": 448,
    "patch_size": 14,
    "projector_input_dim": 4096,
    "projector_output_dim": 4096,
    "vision_output_dim": 7680,
}
_DEFAULT_PATCH_ID = 200092
_FIXED = {"num_channels": 3, "pixel_shuffle_ratio": 0.5, "projector_dropout": 0.0, "attention_dropout": 0.0}
_PIXELS = {
    "do_resize": True,
    "resample": 2,  # bilinear
    "resize_to_max_canvas": False,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def tower_config(vision: VisionConfig) -> dict[str, Any]:
    rope = {"rope_theta": vision.rope_theta}  # transformers 4 reads it from outside `rope_parameters`
    kind = {"model_type": "llama4_vision_model", "rope_parameters": {"rope_type": "default"} | rope}
    return kind | rope | _tower_fields(vision)


def with_vision(text_fields: dict[str, Any], vision: VisionConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    """The whole `config.json`, around that of `Llama4ForCausalLM`."""
    ids = markers(tokenizer)
    return {
        "architectures": ["Llama4ForConditionalGeneration"],
        "model_type": "llama4",
        "text_config": text_fields,
        "vision_config": tower_config(vision),
        "boi_token_index": ids.image_start,
        "eoi_token_index": ids.image_end,
        "image_token_index": ids.patch,
        **{key: text_fields[key] for key in ("tie_word_embeddings", "dtype") if key in text_fields},
    }


def processor_files(vision: VisionConfig) -> dict[str, dict[str, Any]]:
    """By file name. With the tokenizer's files, `AutoProcessor` opens them."""
    kind = {"processor_class": "Llama4Processor"}
    images = {"image_processor_type": "Llama4ImageProcessor", "do_convert_rgb": True, "max_patches": vision.max_tiles}
    return {PROCESSOR: kind | _token_fields(vision), IMAGE_PROCESSOR: kind | images | _pixel_fields(vision)}


def read_vision(fields: dict[str, Any], processor: dict[str, Any], image_processor: dict[str, Any]) -> VisionConfig:
    """From `config.json` and the processor's two files, which are empty if absent.

    It raises what `read_hf_config` explains, and `check_model` is still to be called.
    """
    tower = _DEFAULTS | (fields.get("vision_config") or {})
    images = processor.get("image_processor") or image_processor  # transformers 5 saves one inside the other
    vision = VisionConfig(
        **{ours: tower[theirs] for ours, theirs in _SETTINGS.items()},
        rope_theta=(tower.get("rope_parameters") or {}).get("rope_theta", tower.get("rope_theta", 10_000.0)),
        max_tiles=images.get("max_patches", 16),
    )
    for part, given, needed in (
        ("vision_config", tower, _tower_fields(vision)),
        ("processor", processor, _token_fields(vision)),
        ("image processor", images, _pixel_fields(vision)),
    ):
        for key, value in needed.items():
            if given.get(key, value) != value:
                raise UserError(f"its {part} has {key} {given[key]}, and this model can express only {value}.")
    return vision


def check_patch_token(fields: dict[str, Any], tokenizer: Tokenizer, source: str) -> None:
    """transformers puts an image's vectors at the id that `config.json` names, and we at the tokenizer's."""
    given = fields.get("image_token_id", fields.get("image_token_index", _DEFAULT_PATCH_ID))
    if (patch := tokenizer.backend.token_to_id("<|patch|>")) not in (None, given):
        raise UserError(
            f"{source} has image_token_index {given}, but its tokenizer's <|patch|> is {patch}. "
            "Correct its config.json, or save the model's own tokenizer into that folder."
        )


def _tower_fields(vision: VisionConfig) -> dict[str, Any]:
    widths = dict.fromkeys(("projector_output_dim", "vision_output_dim"), vision.adapter_dim)
    named = {theirs: getattr(vision, ours) for ours, theirs in _SETTINGS.items()}
    return named | widths | {"intermediate_size": 4 * vision.dim} | _FIXED


def _token_fields(vision: VisionConfig) -> dict[str, Any]:
    return {"patch_size": vision.patch_size, "pixel_shuffle_ratio": 0.5}


def _pixel_fields(vision: VisionConfig) -> dict[str, Any]:
    return {"size": {"height": vision.tile_size, "width": vision.tile_size}} | _PIXELS
