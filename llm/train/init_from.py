"""Starting a run from a MODEL's weights. Only they are taken: optimizer, schedule and data begin anew."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from llm.checkpoint.manifest import FOLDER, readable_manifests
from llm.config.load import ANY_SIZE, build_config, flatten, load_settings, merge
from llm.config.schema import AUTO, ModelConfig, RunConfig
from llm.data.mixture import Mixture
from llm.errors import UserError
from llm.interop.settings import hf_config
from llm.interop.stored import StoredModel, open_model


def load_run(source: str, overrides: Sequence[str] = (), defaults: Mapping[str, Any] | None = None) -> RunConfig:
    """`load_config`, with the `model.*` that `init_from` supplies."""
    return build_run(load_settings(source, overrides, defaults))


def build_run(settings: Mapping[str, Any]) -> RunConfig:
    if not settings.get("init_from"):
        return build_config(settings)
    given = {key: value for key, value in settings.items() if value != AUTO or not key.startswith("model.")}
    given = {key: value for key, value in given.items() if (key, value) != ("model", None)}
    others = {key: value for key, value in given.items() if not key.startswith("model.")}
    config = build_config(ANY_SIZE | others)
    # A run that has begun no longer needs its source.
    saved = list(readable_manifests(Path(config.out)).values())
    model = saved[-1].run_config.model if saved else open_model(config.init_from or "").config
    wanted = build_config(merge(flatten(model.to_dict(), "model."), given)).model
    _check_same_model(wanted, model, f"out={config.out}" if saved else f"init_from={config.init_from}")
    return config.but(model=_with_choices(wanted, model))


def initial_model(config: RunConfig, data: Mixture) -> StoredModel | None:
    """The weights before the first step, if they are not random."""
    if not config.init_from:
        return None
    stored = open_model(config.init_from)
    ours, theirs = data.tokenizer, stored.tokenizer
    # Not by fingerprint: transformers rebuilds some tokenizers with another split pattern, but the same ids.
    if (ours.backend.get_vocab(), ours.eos_id) != (theirs.backend.get_vocab(), theirs.eos_id):
        folder = stored.checkpoint.folder / "tokenizer" if stored.checkpoint else stored.name
        raise UserError(
            f"{data} has tokenizer {ours.fingerprint}, but init_from={config.init_from} has tokenizer "
            f"{theirs.fingerprint}. Shard the text again with --tokenizer {folder}."
        )
    _check_same_model(config.model, stored.config, f"init_from={config.init_from}")
    return stored


def pinned(config: RunConfig, data: Mixture) -> RunConfig:
    """It names the checkpoint that a run folder stands for now, because that run may go on."""
    if not (stored := initial_model(config, data)):
        return config
    return config.but(init_from=stored.name, model=_with_choices(config.model, stored.config))


def stands_for(given: str | None, saved: str | None) -> bool:
    """Whether `pinned` can have made the one of the other."""
    return bool(given and saved and Path(saved) in (Path(given), Path(given, FOLDER, Path(saved).name)))


def _with_choices(wanted: ModelConfig, model: ModelConfig) -> ModelConfig:
    """Whether the image encoder learns, and into how many tiles an image is cut, is for the run to say."""
    if not (wanted.vision and model.vision):
        return model
    return model.but(vision=model.vision.but(frozen=wanted.vision.frozen, max_tiles=wanted.vision.max_tiles))


def _check_same_model(wanted: ModelConfig, model: ModelConfig, holder: str) -> None:
    """A setting that has no effect, such as `top_k` without experts, may differ."""
    model = _with_choices(wanted, model)
    ours, theirs = wanted.to_dict(), model.to_dict()
    names = [
        name
        for name, value in wanted
        if value not in (AUTO, getattr(model, name))
        and (name == "vision" or hf_config(model.but(**{name: value}), 1) != hf_config(model, 1))
    ]
    conflicts = [text for name in names for text in _differences(f"model.{name}", theirs[name], ours[name])]
    if conflicts:
        raise UserError(f"{holder} has {'; '.join(conflicts)}. Remove those settings: init_from supplies model.*.")


def _differences(key: str, theirs: Any, ours: Any) -> list[str]:
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return [text for name in ours for text in _differences(f"{key}.{name}", theirs[name], ours[name])]
    return [] if ours == theirs else [f"{key}={theirs}, not {ours}"]
