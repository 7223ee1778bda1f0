"""Mappings from another data set's label ids to a model's classes.

A source class may correspond to a set of model classes. For example, KITTI-360's vegetation
includes trunks, so its label means "vegetation or trunk".
"""

from dataclasses import dataclass
from typing import Any

from models.clouds.class_schemes import Category, ClassScheme
from models.datasets.classes import MAX_RAW_ID, parse_integers, require_unique_ids
from models.errors import InputError


@dataclass(frozen=True)
class LabelMap:
    source_scheme: ClassScheme  # The data set's own classes and ids.
    targets: tuple[tuple[str, ...], ...]  # The model class names for each source class.

    def resolve_targets(self, scheme: ClassScheme) -> list[tuple[int, ...]]:
        """Return the indices in `scheme` of each source class's targets."""
        names = scheme.names
        if unknown_names := {name for target in self.targets for name in target} - set(names):
            raise InputError(
                f"the label map {self.source_scheme.name} refers to {sorted(unknown_names)}, which "
                f"are not classes of the model: map each id to some of {', '.join(names)}"
            )
        return [tuple(dict.fromkeys(map(names.index, target))) for target in self.targets]


def parse_label_map(value: Any, ignore: Any = None) -> LabelMap:
    """Parse a preset name, or a mapping from class names to ids or to `{ids, classes}`."""
    name, ignored_ids = "custom", {0}
    if isinstance(value, str) and value.lower() in _PRESETS:
        name = value.lower()
        id_range, value = _PRESETS[name]
        ignored_ids.update(id_range)
    elif not isinstance(value, dict) or not value:
        raise InputError(
            f"a label map must be one of {', '.join(_PRESETS)}, or entries such as "
            f"`plants: {{ids: [21], classes: [vegetation, trunk]}}`, not {value!r:.60}"
        )
    entries = [_parse_entry(str(class_name), entry) for class_name, entry in value.items()]
    categories, targets = zip(*entries, strict=True)
    class_ids = [raw_id for category in categories for raw_id in category.raw_ids]
    ignored_ids.difference_update(class_ids)
    if ignore not in (None, []):
        ignored_ids.update(parse_integers(ignore, "ignore", MAX_RAW_ID))
    require_unique_ids([*ignored_ids, *class_ids], "labels and ignore")
    return LabelMap(ClassScheme(name, categories, tuple(sorted(ignored_ids))), targets)


def _parse_entry(name: str, entry: Any) -> tuple[Category, tuple[str, ...]]:
    entry = entry if isinstance(entry, dict) else {"ids": entry}
    if unknown_keys := set(entry) - {"ids", "classes"}:
        raise InputError(f"{name} has the unknown key {unknown_keys.pop()!r}: use ids and classes")
    targets = entry.get("classes", name)
    targets = targets if isinstance(targets, list) else [targets]
    if not targets or not all(isinstance(target, str) for target in targets):
        raise InputError(f"the classes of {name} must be class names, not {targets!r:.60}")
    raw_ids = parse_integers(entry.get("ids"), f"the ids of {name}", MAX_RAW_ID)
    return Category(name, raw_ids, (0, 0, 0)), tuple(targets)


def _map_to(classes: str, *raw_ids: int) -> dict[str, Any]:
    return {"ids": list(raw_ids), "classes": classes.split()}


_VEHICLES = "car truck other-vehicle"
# Each preset maps to SemanticKITTI's classes. The unlisted ids of its range are ignored.
_PRESETS: dict[str, tuple[range, dict[str, Any]]] = {
    # The LAS classification. Most files classify roads as ground, and vegetation by height alone.
    "asprs": (
        range(256),
        {
            "ground": _map_to("terrain sidewalk other-ground road parking", 2),
            "low-vegetation": _map_to("vegetation terrain", 3),
            "vegetation": _map_to("vegetation trunk", 4, 5),
            "building": 6,
            "road": _map_to("road parking", 11),
        },
    ),
    "kitti360": (
        range(45),
        {
            "road": 7,
            "sidewalk": 8,
            "parking": 9,
            "ground": _map_to("other-ground sidewalk parking terrain", 6),
            "building": [11, 34],
            "fence": [12, 13, 14, 35],
            "pole": [17, 37],
            "traffic-sign": 20,
            "vegetation": _map_to("vegetation trunk", 21),
            "terrain": 22,
            "person": 24,
            "rider": _map_to("bicyclist motorcyclist", 25),
            "car": 26,
            "truck": 27,
            "other-vehicle": [28, 29, 30, 31],
            "motorcycle": 32,
            "bicycle": 33,
        },
    ),
    # The ids are the published ones plus 1, so that 0 means unlabelled.
    "mcd": (
        range(30),
        {
            "road": _map_to("road parking", 14, 17),
            "sidewalk": _map_to("sidewalk other-ground", 7, 19),
            "building": 3,
            "fence": [1, 8],
            "pole": 16,
            "traffic-sign": 23,
            "vegetation": _map_to("vegetation terrain", 26),
            "trunk": 25,
            "person": 15,
            "bicycle": 2,
            "vehicle": _map_to(_VEHICLES, 27, 29),
        },
    ),
    # The 32 general classes of nuScenes-lidarseg. Its two-wheelers include their riders.
    "nuscenes": (
        range(32),
        {
            "person": [2, 3, 4, 6],
            "fence": 9,
            "bicycle": _map_to("bicycle bicyclist", 14),
            "other-vehicle": [15, 16, 18, 22],
            "car": 17,
            "motorcycle": _map_to("motorcycle motorcyclist", 21),
            "truck": 23,
            "driveable-surface": _map_to("road parking", 24),
            "other-ground": 25,
            "sidewalk": 26,
            "terrain": 27,
            "manmade": _map_to("building fence pole traffic-sign", 28),
            "vegetation": _map_to("vegetation trunk", 30),
        },
    ),
    "pandaset": (
        range(43),
        {
            "road": _map_to("road parking", 7, 8, 9, 10),
            "sidewalk": 11,
            "vegetation": _map_to("vegetation trunk", 5),
            "building": 41,
            "vehicle": _map_to(f"{_VEHICLES} motorcycle", *range(13, 24)),
            "person": _map_to("person bicyclist motorcyclist", 30, 31),
        },
    ),
    "oakland": (
        range(1000, 1600),
        {
            "ground": _map_to(
                "road parking sidewalk other-ground terrain", 1202, 1203, 1205, 1206, 1301
            ),
            "vegetation": _map_to("vegetation trunk", 1300, *range(1302, 1307)),
            "structure": _map_to("building fence", *range(1400, 1500)),
            "pole": _map_to("pole traffic-sign", *range(1100, 1200)),
            "vehicle": _map_to(_VEHICLES, 1501),
            "person": 1500,
        },
    ),
}
LABEL_MAP_PRESETS = tuple(_PRESETS)
