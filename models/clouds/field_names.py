"""Matching of field names across the spellings that different programs use."""

import re
from collections.abc import Iterable

# Normalised names, in order of preference.
INTENSITY_NAMES = (
    "intensity",
    "intensities",
    "remission",
    "remissions",
    "reflectance",
    "reflectivity",
    "i",
    "signal",
    "amplitude",
)
# The suffix of a name such as "x (mm)" or "x_mm".
UNIT_SUFFIX_PATTERN = re.compile(r"\s*[(\[]([^()\[\]]*)[)\]]$|[ _/](mm|cm|dm|km|m|ft)$")
_PREFIX_PATTERN = re.compile(r"^(scalar|points?m?|pos|position|coords?|field)[ _.:]+")
_ALIASES = {
    "easting": "x",
    "northing": "y",
    # ParaView and VeloView use these names.
    "points:0": "x",
    "points:1": "y",
    "points:2": "z",
    "points_m_xyz:0": "x",
    "points_m_xyz:1": "y",
    "points_m_xyz:2": "z",
}
# In order of preference. Ouster's tools name the first of two returns x1, y1 and z1.
_AXIS_CANDIDATES = (("x", "x1"), ("y", "y1"), ("z", "z1", "elevation", "height", "altitude"))


def normalise_field_name(name: str) -> str:
    """Return `name` in lower case, without a unit or a prefix such as CloudCompare's `scalar_`."""
    name = name.strip().lower()
    return _ALIASES.get(name) or _PREFIX_PATTERN.sub("", UNIT_SUFFIX_PATTERN.sub("", name))


def find_field_name(names: list[str], candidates: Iterable[str]) -> str | None:
    """Return the entry of `names` that matches the earliest of `candidates`.

    An exact match takes precedence over a lower-case match, and that over a normalised match.
    """
    lookup = {normalise_field_name(name): name for name in reversed(names)}
    lookup |= {name.lower(): name for name in reversed(names)} | {name: name for name in names}
    return next((lookup[candidate] for candidate in candidates if candidate in lookup), None)


def find_axis_names(names: list[str]) -> list[str] | None:
    """Return the entries of `names` for x, y and z, or None if any is missing."""
    x, y, z = (find_field_name(names, candidates) for candidates in _AXIS_CANDIDATES)
    return [x, y, z] if x and y and z else None


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Append `_2`, `_3` and so on to repeated `names`."""
    unique_names: dict[str, None] = {}
    for name in names:
        candidate, suffix = name, 1
        while candidate in unique_names:
            suffix += 1
            candidate = f"{name}_{suffix}"
        unique_names[candidate] = None
    return list(unique_names)


def format_names(names: Iterable[str]) -> str:
    """Escape, truncate and join untrusted `names` for an error message."""
    names = list(names)
    return ", ".join(f"{name!a:.40}" for name in names[:16]) + (", ..." if len(names) > 16 else "")


def truncate_name(name: str, max_bytes: int) -> str:
    """Return the longest prefix of `name` whose UTF-8 encoding fits in `max_bytes`."""
    return name.encode()[:max_bytes].decode(errors="ignore")
