"""Units of length that a file declares in its column names or comments."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from models.clouds.field_names import UNIT_SUFFIX_PATTERN, format_names
from models.clouds.options import METRES_PER_UNIT
from models.errors import InputError

_UNIT_COMMENT_PATTERN = re.compile(
    r"(?i)[\W_]*(?:(?:length|linear|coordinate)[ _])?units?\W+(?:are |in )*(.*)"
)
_UNIT_SPELLINGS = {
    "m": r"met(er|re)s?",
    "dm": r"decimet(er|re)s?",
    "cm": r"centimet(er|re)s?",
    "mm": r"millimet(er|re)s?",
    "km": r"kilomet(er|re)s?",
    "in": r"inch(es)?",
    "ft": r"(international|intl?)?(ft|feet|foot)",
    "us-ft": r"(us|survey|ussurvey)(ft|feet|foot)|(ft|feet|foot)us",
}


@dataclass(frozen=True)
class Units:
    """The units of a cloud's x, y and z coordinates."""

    name: str
    metres_per_unit: tuple[float, float, float]

    @classmethod
    def from_names(cls, *names: str) -> Self:
        """Create units from one key of `METRES_PER_UNIT`, or from one key for each axis."""
        x, y, z = (METRES_PER_UNIT[name] for name in (names * 3)[:3])
        return cls(", ".join(dict.fromkeys(names)), (x, y, z))


def find_units_in_comments(lines: Iterable[str]) -> Units | None:
    """Return the units of the first line that resembles "Units: US survey feet"."""
    for line in lines:
        if (match := _UNIT_COMMENT_PATTERN.match(line)) and (unit := _parse_unit(match[1])):
            return Units.from_names(unit)
    return None


def find_units_in_axis_names(axis_names: list[str]) -> Units | None:
    """Return the units in column names such as "X (mm)"."""
    matches = [UNIT_SUFFIX_PATTERN.search(name.strip().lower()) for name in axis_names]
    suffixes = [match[1] or match[2] or "" for match in matches if match]
    units = [unit for suffix in suffixes if (unit := _parse_unit(suffix))]
    if len(units) == 3:
        return Units.from_names(*units)
    if set(units) - {"m"}:
        raise InputError(
            f"only some of the columns {format_names(axis_names)} declare a unit: if all three "
            f"are in {units[0]}, set units={units[0]}; otherwise add a unit to each name"
        )
    return None


def _parse_unit(text: str) -> str | None:
    """Return the key of `METRES_PER_UNIT` that `text` spells, if any."""
    letters = re.sub(r"[^a-z]", "", text.lower())
    for unit, pattern in _UNIT_SPELLINGS.items():
        if re.fullmatch(f"{unit}|{pattern}", letters):
            return unit
    return None
