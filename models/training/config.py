"""Parsing of configuration files and flags into a training configuration.

Settings are passed as one flat mapping, with dotted names such as `architecture.widths`.
"""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from models.clouds.class_schemes import SEMANTIC_KITTI, ClassScheme
from models.clouds.options import SensorOptions
from models.datasets.classes import LICENCE_NOTICES, parse_scheme
from models.datasets.label_maps import LabelMap, parse_label_map
from models.datasets.options import (
    DatasetOptions,
    apply_label_field,
    parse_dataset_options,
    parse_sensor_setting,
)
from models.errors import InputError, ModelError
from models.js3c.features import FEATURE_NAMES
from models.js3c.serialisation.manifest import Manifest
from models.training.recipe import FINE_TUNING_DEFAULTS, PRESETS, Recipe
from models.validation import check_choice, check_range, convert_field

type Settings = dict[str, Any]
_NESTED_GROUPS = ("architecture", "augmentation")
_NON_RECIPE_SETTINGS = (
    "preset",
    "classes",
    "ignore",
    "train",
    "val",
    "notice",
    "sensor",
    "datasets",
    "label_field",
)


@dataclass(frozen=True)
class TrainingConfig:
    recipe: Recipe
    scheme: ClassScheme
    sensor: SensorOptions
    train: str | None  # A split in the syntax of `select_frames`, or None for the default.
    val: str | None
    notice: str
    datasets: Mapping[str, DatasetOptions]  # By the name of the data set's directory.
    default_dataset: DatasetOptions  # The options of every other data set.


class _StrictLoader(yaml.SafeLoader):
    """Parses `08`, `010` and `1:30` as strings, and rejects duplicate keys."""

    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        digits = node.value.removeprefix("-").replace("_", "")
        is_decimal = digits.isdigit() and (digits == "0" or not digits.startswith("0"))
        return super().construct_yaml_int(node) if is_decimal else node.value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [str(key.value) for key, _ in node.value]
        if duplicates := {key for key in keys if keys.count(key) > 1}:
            raise yaml.YAMLError(f"duplicate key {duplicates.pop()!r}")
        return super().construct_mapping(node, deep)


_StrictLoader.add_constructor("tag:yaml.org,2002:int", _StrictLoader.construct_yaml_int)


def read_settings(path: Path | None, assignments: Iterable[str] = ()) -> Settings:
    """Read a YAML or JSON file, and apply each `name=value` of `assignments` over it."""
    settings = {} if path is None else _parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(settings, dict):
        raise InputError(f"{path} must contain a mapping, with entries such as `steps: 2000`")
    for group in _NESTED_GROUPS:
        if isinstance(settings.get(group), dict):
            settings |= {f"{group}.{name}": value for name, value in settings.pop(group).items()}
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"--set takes name=value, not {assignment!r}")
        if name == "steps":
            settings.pop("epochs", None)
        settings[name] = _parse_yaml(value, f"--set {name}")
    return settings


def build_config(settings: Mapping[str, Any], parent: Manifest | None = None) -> TrainingConfig:
    """Validate `settings`. A `parent` model fixes the architecture and provides defaults."""
    recipe, scheme = _build_recipe(settings, parent), _build_scheme(settings, parent)
    parent_notice = parent.notice if parent else ""
    default_notice = "" if parent_notice else LICENCE_NOTICES.get(scheme.name, "")
    notice = str(settings.get("notice", default_notice) or "").strip()
    datasets, label_field = _parse_datasets(settings.get("datasets")), settings.get("label_field")
    return TrainingConfig(
        recipe,
        scheme,
        parse_sensor_setting(settings.get("sensor")),
        train=_normalise_split(settings.get("train")),
        val=_normalise_split(settings.get("val")),
        notice="\n".join(dict.fromkeys(filter(None, [parent_notice, notice]))),
        datasets={
            name: apply_label_field(item, label_field, scheme) for name, item in datasets.items()
        },
        default_dataset=apply_label_field(DatasetOptions(), label_field, scheme),
    )


def load_scheme(name_or_path: str) -> ClassScheme:
    """Return a built-in scheme by name, or the `classes` of a configuration file."""
    path = Path(name_or_path)
    settings = read_settings(path) if path.suffix or path.is_file() else {"classes": name_or_path}
    return parse_scheme(settings.get("classes"), settings.get("ignore"))


def load_label_map(name_or_path: str) -> LabelMap:
    """Return a label map preset by name, or the `labels` and `ignore` of a YAML file."""
    path = Path(name_or_path)
    settings = read_settings(path) if path.suffix or path.is_file() else {"labels": name_or_path}
    return parse_label_map(settings.get("labels"), settings.get("ignore"))


def flatten_recipe(recipe: Recipe) -> Settings:
    settings = asdict(recipe)
    for group in _NESTED_GROUPS:
        settings |= {f"{group}.{name}": value for name, value in settings.pop(group).items()}
    return settings


def _build_recipe(settings: Mapping[str, Any], parent: Manifest | None) -> Recipe:
    preset = settings.get("preset", "default")
    check_choice("preset", preset, PRESETS)
    recipe = PRESETS[preset]
    if parent:
        recipe = replace(recipe, architecture=parent.architecture, votes=parent.votes)
        recipe = replace(recipe, **FINE_TUNING_DEFAULTS) if preset == "default" else recipe
    if "steps" in settings:
        recipe = replace(recipe, epochs=0)
    valid_names = [*_NON_RECIPE_SETTINGS, *flatten_recipe(recipe)]
    for name, value in settings.items():
        if name not in valid_names:
            matches = difflib.get_close_matches(str(name), valid_names, 1, 0.5)
            hint = f": did you mean {matches[0]}?" if matches else ""
            raise InputError(f"unknown setting {name!r}{hint}")
        if name not in _NON_RECIPE_SETTINGS:
            recipe = _replace_field(recipe, name, value)
    _validate_recipe(recipe)
    if parent and recipe.architecture != parent.architecture:
        raise ModelError(
            "a fine-tuned model keeps its parent's architecture: remove the architecture settings"
        )
    return recipe


def _build_scheme(settings: Mapping[str, Any], parent: Manifest | None) -> ClassScheme:
    is_poss_preset = settings.get("preset") == "paper-poss"
    classes = settings.get("classes", "semanticposs" if is_poss_preset else None)
    if classes is not None:
        return parse_scheme(classes, settings.get("ignore"))
    scheme = parent.scheme if parent else SEMANTIC_KITTI
    if "ignore" not in settings:
        return scheme
    class_ids = {category.name: list(category.raw_ids) for category in scheme.categories}
    ignored_ids = parse_scheme(class_ids, settings["ignore"]).ignored_ids
    return replace(scheme, ignored_ids=tuple(sorted({*ignored_ids, *scheme.ignored_ids})))


def _parse_datasets(value: Any) -> dict[str, DatasetOptions]:
    if value and not isinstance(value, dict):
        raise InputError(f"datasets must map directory names to options, not {value!r:.60}")
    return {str(name): parse_dataset_options(str(name), value[name]) for name in value or {}}


def _parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not valid YAML: {error}") from error


def _normalise_split(value: Any) -> str | None:
    if isinstance(value, list):
        return ",".join(map(str, value)) or "none"
    return None if value is None else str(value)


def _replace_field(options: Any, dotted_name: str, value: Any) -> Any:
    """Return a copy of the dataclass `options` with one validated, possibly nested, field."""
    name, _, nested_name = dotted_name.partition(".")
    if nested_name:
        value = _replace_field(getattr(options, name), nested_name, value)
    elif name.endswith("_depths") and value in ([], ()):  # The only lists that may be empty.
        value = ()
    else:
        value = convert_field(type(options), name, value)
    return replace(options, **{name: value})


def _validate_recipe(recipe: Recipe) -> None:
    architecture = recipe.architecture
    widths = architecture.widths
    # A translation by 64 voxels preserves the results of at most seven levels.
    if not 2 <= len(widths) <= 7 or any(width % 16 or not 16 <= width <= 512 for width in widths):
        raise InputError(
            "architecture.widths must be 2 to 7 multiples of 16, each at most 512, "
            f"not {list(widths)}"
        )
    depths = architecture.encoder_depths, architecture.decoder_depths
    if any(depths) and tuple(map(len, depths)) != (len(widths), len(widths) - 1):
        raise InputError(
            f"with {len(widths)} widths, architecture.encoder_depths needs {len(widths)} entries "
            f"and decoder_depths {len(widths) - 1}, not {len(depths[0])} and {len(depths[1])}"
        )
    for depth in depths[0] + depths[1]:
        check_range("each of architecture.encoder_depths and decoder_depths", depth, 0, 16)
    check_range("architecture.voxels_per_metre", architecture.voxels_per_metre, 0.01, 1000)
    for feature in architecture.features:
        check_choice("each of architecture.features", feature, FEATURE_NAMES)
    if recipe.completion_crop % 2:
        raise InputError(f"completion_crop must be even, not {recipe.completion_crop}")
