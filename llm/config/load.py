"""From a YAML file or a preset, and `key=value` overrides, to a RunConfig."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from llm.config.rules import LENGTH_KEYS, check_data
from llm.config.schema import RunConfig, Section
from llm.errors import UserError

_HERE = Path(__file__).parent
# A wheel carries the presets inside the package; a checkout has them at its root.
PRESETS = _HERE / "presets" if (_HERE / "presets").is_dir() else _HERE.parents[1] / "configs"
DATA_KEYS = ("data.path", "data.sources")
ANY_SIZE = {"model.dim": 64, "model.num_layers": 1}  # to validate settings whose size is still to come
PATH_KEYS = ("out", "data.path", "init_from", "cooldown_from", "checkpoint.mirror")


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def load_config(source: str, overrides: Sequence[str] = (), defaults: Mapping[str, Any] | None = None) -> RunConfig:
    return build_config(load_settings(source, overrides, defaults))


def load_settings(source: str | None, overrides: Sequence[str], defaults: Mapping[str, Any] | None) -> dict[str, Any]:
    """Under dotted keys, and not yet validated."""
    settings, given = {} if source is None else _read(source), dict(map(_parse_override, overrides))
    if given.get("init_from") and source and _is_preset(source):  # a given model replaces a preset's
        settings = {key: value for key, value in settings.items() if not key.startswith("model.")}
    if any(given.get(key) for key in DATA_KEYS):  # new data replaces the file's, in either form
        settings = {key: value for key, value in settings.items() if key not in DATA_KEYS}
    unwanted = DATA_KEYS if (settings | given).get("data.sources") else ()
    settings = {key: value for key, value in (defaults or {}).items() if key not in unwanted} | settings
    if any(given.get(key) is not None for key in LENGTH_KEYS):  # a new length replaces the file's, in any unit
        settings = {key: value for key, value in settings.items() if key not in LENGTH_KEYS}
    for key, value in given.items():
        settings = merge(settings, {key: value})
    return settings


def has_size(settings: Mapping[str, Any]) -> bool:
    return any(settings.get(key) is not None for key in (*ANY_SIZE, "init_from"))


def merge(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply dotted changes. Setting `a` drops an earlier `a.b`, and the reverse."""
    changes = flatten(changes)
    kept = {
        key: value
        for key, value in settings.items()
        if not any(key.startswith(f"{new}.") or new.startswith(f"{key}.") for new in changes)
    }
    return kept | changes


def build_config(settings: Mapping[str, Any]) -> RunConfig:
    """Validate settings under dotted keys."""
    tree: dict[str, Any] = {"model": {}, "data": {}}
    for key, value in settings.items():
        *parents, name = key.split(".")
        node = tree
        for parent in parents:
            if not isinstance(node.get(parent), dict):
                node[parent] = {}
            node = node[parent]
        node[name] = value
    try:
        config = RunConfig.model_validate(tree)
    except ValidationError as error:
        raise UserError("\n".join(dict.fromkeys(map(_explain, error.errors())))) from None
    check_data(config.data)
    if config.data.stages and config.train.max_passes:
        raise UserError("train.max_passes cannot follow data.stages. Set the run's length instead.")
    return config


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def to_yaml(config: RunConfig) -> str:
    return yaml.safe_dump(config.to_dict(), sort_keys=False, allow_unicode=True)


def schema_fields(section: type[Section] = RunConfig, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting under its dotted key."""
    for name, field in section.model_fields.items():
        if field.description:
            yield prefix + name, field
        for kind in (field.annotation, *get_args(field.annotation)):
            if get_origin(field.annotation) is not list and isinstance(kind, type) and issubclass(kind, Section):
                yield from schema_fields(kind, f"{prefix}{name}.")


class _Loader(yaml.SafeLoader):
    """YAML lets a repeated key silently erase the first, which would ignore a setting."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` appears twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _is_preset(source: str) -> bool:
    return source in preset_names() and not Path(source).is_file()


def _read(source: str) -> dict[str, Any]:
    path = PRESETS / f"{source}.yaml" if _is_preset(source) else Path(source)
    if not path.exists() or path.is_dir():
        raise UserError(f"{source} is neither a config file nor a preset ({', '.join(preset_names())}).")
    return read_settings(path, "out: runs/demo")


def read_settings(path: Path, example: str) -> dict[str, Any]:
    """A YAML file's values, under dotted keys."""
    try:
        with path.open("rb") as file:
            tree = yaml.load(file, _Loader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold settings, such as `{example}`.")
    return flatten(tree)


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise UserError(f"`{text}` is not an override. Write key=value, such as train.steps=100.")
    if key in PATH_KEYS and (value != "null" or key in ("out", "data.path")):
        return key, value
    try:
        return key, yaml.load(value, _Loader)
    except yaml.YAMLError:
        raise UserError(f"The value in `{text}` is not valid YAML.") from None


def _explain(error: ErrorDetails) -> str:
    key, value = ".".join(map(str, error["loc"])), error["input"]
    known = dict(schema_fields())
    if key.startswith("parallel.expert."):  # one error for each of the forms that it may take
        return f"parallel.expert={value}: write a whole number from 1, or max."
    if key == "checkpoint.mirror":  # not repeated, because it may hold a password
        return f"{key}: {error['msg'].removeprefix('Value error, ')}."
    if error["type"] == "missing":
        return f"{key} is required. Set it in the config, or add {key}=... to the command."
    if error["type"] == "extra_forbidden":
        key = next(iter(flatten({key: value})), key)
        close = [name for name in known if name.endswith(f".{key.rpartition('.')[2]}")]
        close = close or difflib.get_close_matches(key, known, n=1)
        return f"{key} is not a setting. " + (f"Did you mean {close[0]}?" if close else "See docs/config.md.")
    if error["type"] == "model_type":
        return f"{key}={value}: {key} is a section; give the settings under it."
    return f"{key}={value}: {error['msg'].removeprefix('Value error, ')}."
