"""The built-in class schemes, and the parser for user-defined ones."""

import colorsys
from collections import Counter
from typing import Any

from models.clouds.class_schemes import SEMANTIC_KITTI, Category, ClassScheme
from models.errors import InputError

SEMANTIC_POSS = ClassScheme(
    "semanticposs",
    (
        Category("people", (4, 5), (255, 30, 30)),
        Category("rider", (6,), (255, 40, 200)),
        Category("car", (7,), (100, 150, 245)),
        Category("trunk", (8,), (135, 60, 0), 5),
        Category("plants", (9,), (0, 175, 0), 4),
        Category("traffic-sign", (10, 11, 12), (255, 0, 0)),
        Category("pole", (13,), (255, 240, 150)),
        Category("building", (15,), (255, 200, 0), 6),
        Category("fence", (17,), (255, 120, 50)),
        Category("bike", (21,), (100, 230, 245)),
        Category("ground", (22,), (128, 128, 128), 2),
    ),
    ignored_ids=(0, 14, 16),
)
SCHEMES = {scheme.name: scheme for scheme in (SEMANTIC_KITTI, SEMANTIC_POSS)}
OFFICIAL_VALIDATION_SEQUENCES = {"semantickitti": "08", "semanticposs": "02"}
# A scheme does not identify the scans that were used, so these notices are conditional. Their text
# is part of the manifest of every resumable run, and must not change.
LICENCE_NOTICES = {
    name: f"If trained on {title}'s own scans, this head is for non-commercial use only."
    for name, title in (("semantickitti", "SemanticKITTI"), ("semanticposs", "SemanticPOSS"))
}
MAX_CLASS_COUNT = 250
MAX_RAW_ID = 65535


def parse_scheme(classes: Any, ignore: Any = None) -> ClassScheme:
    """Parse a scheme name, or a mapping from class names to ids or to `{ids, colour, asprs}`."""
    if isinstance(classes, str) and classes.lower() in SCHEMES:
        built_in = SCHEMES[classes.lower()]
        name, categories, ignored_ids = built_in.name, built_in.categories, built_in.ignored_ids
    elif isinstance(classes, dict) and 2 <= len(classes) <= MAX_CLASS_COUNT:
        name = "custom"
        categories = tuple(_parse_category(i, *item) for i, item in enumerate(classes.items()))
        ignored_ids = () if any(0 in category.raw_ids for category in categories) else (0,)
    else:
        raise InputError(
            f"classes must be {' or '.join(SCHEMES)}, or 2 to {MAX_CLASS_COUNT} entries such as "
            f"`car: [10, 252]`, not {classes!r:.60}"
        )
    if ignore not in (None, []):
        ignored_ids = tuple(sorted({*ignored_ids, *parse_integers(ignore, "ignore", MAX_RAW_ID)}))
    class_ids = [raw_id for category in categories for raw_id in category.raw_ids]
    require_unique_ids([*ignored_ids, *class_ids], "classes and ignore")
    return ClassScheme(name, categories, ignored_ids)


def require_unique_ids(raw_ids: list[int], setting_name: str) -> None:
    if duplicates := [raw_id for raw_id, count in Counter(raw_ids).items() if count > 1]:
        raise InputError(f"label ids {duplicates} are listed twice in {setting_name}")


def parse_integers(value: Any, setting_name: str, maximum: int) -> tuple[int, ...]:
    """Parse one integer or a non-empty list of integers from 0 to `maximum`."""
    values = value if isinstance(value, list) else [value]
    if not values or not all(type(number) is int and 0 <= number <= maximum for number in values):
        raise InputError(f"{setting_name} must be integers from 0 to {maximum}, not {value!r:.60}")
    return tuple(values)


def _parse_category(index: int, name: Any, entry: Any) -> Category:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise InputError(
            f"the class name {name!r} is not a printable string: write `name: [ids]`, or quote it"
        )
    entry = entry if isinstance(entry, dict) else {"ids": entry}
    if unknown_keys := set(entry) - {"ids", "colour", "asprs"}:
        raise InputError(
            f"class {name} has the unknown key {unknown_keys.pop()!r}: use ids, colour and asprs"
        )
    # Hues that are a golden angle apart remain distinct for any class count.
    default_rgb = colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.75, 0.95)
    default_colour = [round(255 * channel) for channel in default_rgb]
    colour = parse_integers(entry.get("colour", default_colour), f"the colour of {name}", 255)
    if len(colour) != 3:
        raise InputError(f"the colour of {name} must be [red, green, blue], not {list(colour)}")
    return Category(
        name,
        parse_integers(entry.get("ids"), f"the ids of {name}", MAX_RAW_ID),
        (colour[0], colour[1], colour[2]),
        parse_integers(entry.get("asprs", 1), f"the asprs code of {name}", 255)[0],
    )
