"""Per-data-set options, for training on several data sets at once."""

from dataclasses import dataclass, replace
from typing import Any

from models.clouds.class_schemes import SEMANTIC_KITTI, ClassScheme
from models.clouds.field_names import normalise_field_name
from models.clouds.options import SensorOptions
from models.datasets.label_maps import LabelMap, parse_label_map
from models.errors import InputError
from models.validation import check_choice, convert_field, declare_option

_KEYS = ("labels", "ignore", "sensor", "weight", "pseudo_labels", "merge", "label_field")


@dataclass(frozen=True)
class DatasetOptions:
    name: str = ""  # If set, it prefixes the data set's sequence names, as in `kitti360/00`.
    label_map: LabelMap | None = None  # None if the data set uses the ids of the model's scheme.
    sensor: SensorOptions | None = None  # None selects the run's sensor options.
    weight: float = declare_option(1.0, minimum=1e-6, maximum=1e6)  # Scales its sampling rate.
    pseudo_labels: bool = False  # Whether the teacher labels its unlabelled points.
    merge: bool = True  # Whether its poses are accurate enough to merge sweeps into maps.
    label_field: str | None = None  # The clouds' field that replaces the .label files.


def parse_dataset_options(name: str, entry: Any) -> DatasetOptions:
    """Parse the entry `name` of the `datasets` setting."""
    if not isinstance(entry, dict):
        raise InputError(
            f"datasets.{name} must be a mapping such as `labels: kitti360`, not {entry!r:.60}"
        )
    for key in entry:
        check_choice(f"each key of datasets.{name}", key, _KEYS)
    if "ignore" in entry and "labels" not in entry:
        raise InputError(f"datasets.{name}.ignore requires `labels`: use the top-level `ignore`")
    return DatasetOptions(
        name,
        parse_label_map(entry["labels"], entry.get("ignore")) if "labels" in entry else None,
        parse_sensor_setting(entry["sensor"]) if "sensor" in entry else None,
        convert_field(DatasetOptions, "weight", entry.get("weight", 1.0)),
        convert_field(DatasetOptions, "pseudo_labels", entry.get("pseudo_labels", False)),
        convert_field(DatasetOptions, "merge", entry.get("merge", True)),
        convert_field(DatasetOptions, "label_field", entry.get("label_field")),
    )


def apply_label_field(
    options: DatasetOptions, label_field: Any, scheme: ClassScheme
) -> DatasetOptions:
    """Set a default `label_field`. With SemanticKITTI classes, `classification` implies `asprs`."""
    label_field = options.label_field or convert_field(DatasetOptions, "label_field", label_field)
    label_map = options.label_map
    is_asprs = normalise_field_name(label_field or "") == "classification"
    if is_asprs and label_map is None and scheme.name == SEMANTIC_KITTI.name:
        label_map = parse_label_map("asprs")
    return replace(options, label_field=label_field, label_map=label_map)


def parse_sensor_setting(value: Any) -> SensorOptions:
    if value and not isinstance(value, dict):
        raise InputError(
            f"sensor must be a mapping such as `intensity_scale: 255`, not {value!r:.60}"
        )
    return SensorOptions.from_mapping(value or {})
