"""The options of a segmentation request. This module imports no numerical library."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from models.clouds.options import (
    INPUT_FORMATS,
    METRES_PER_UNIT,
    OUTPUT_FORMATS,
    SENSOR_PARSERS,
    UP_AXES,
    SensorOptions,
)
from models.errors import InputError
from models.js3c.serialisation.manifest import MAX_VOTES
from models.validation import (
    OptionParsers,
    format_query,
    make_choice_parser,
    parse_boolean,
    parse_options,
)

# The option descriptions of the command line's help and of the OpenAPI document.
OPTION_HELP = {
    "format": f"The input format: {', '.join(INPUT_FORMATS)}. "
    "Default: detected from the filename, or else from the contents.",
    "model": "The model to use, as name or name@digest.",
    "votes": f"The number of test-time augmentation passes, from 1 to {MAX_VOTES}, whose logits "
    "are averaged. Default: the model's setting.",
    "output": f"The output format: {', '.join(OUTPUT_FORMATS)}.",
    "logits": "Include the logits, averaged over the votes, in npz output.",
    "columns": "The columns of a bin, npy or text file: a count, or names such as "
    "x,y,z,intensity,ring. In a bin file, a name may have a type other than float32, as in "
    "ring:u2.",
    "intensity_field": "The name of the intensity field, or none to ignore intensity.",
    "intensity_scale": "The full-scale intensity value, such as 255. "
    "Default: estimated from each cloud's values.",
    "units": f"The unit of x, y and z: {', '.join(METRES_PER_UNIT)}. "
    "Default: auto, which is the unit that the file declares, or else an estimate from the "
    "points.",
    "up": f"The up direction: {', '.join(UP_AXES)}, or a vector such as 0.2,0,0.98. "
    "Default: auto, which is the direction that the file declares, or else an estimate from the "
    "points.",
    "ego_box": "Exclude the points inside the box xmin,ymin,zmin,xmax,ymax,zmax, in metres along "
    "the file's axes.",
}


@dataclass(frozen=True)
class SegmentOptions:
    """The options that `OPTION_HELP` describes. None selects an option's default."""

    format: str | None = None
    model: str | None = None
    votes: int | None = None
    output: str = "json"
    logits: bool = False
    sensor: SensorOptions = SensorOptions()

    def __post_init__(self) -> None:
        if self.logits and self.output != "npz":
            raise InputError(f"logits come only with output=npz, not {self.output}")

    @classmethod
    def from_query(cls, query: Mapping[str, Any]) -> Self:
        """Parse the names in `OPTION_HELP`. An unknown name or invalid value is an `InputError`."""
        values = parse_options(query, _REQUEST_PARSERS | SENSOR_PARSERS)
        sensor = {field.name: values.pop(field.name, None) for field in fields(SensorOptions)}
        return cls(**values, sensor=SensorOptions(**sensor))

    def to_query(self) -> dict[str, str]:
        """Return the query parameters from which `from_query` restores these options."""
        return format_query(self, _REQUEST_PARSERS) | self.sensor.to_query()


def _parse_votes(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,4}", text) or not 1 <= int(text) <= MAX_VOTES:
        raise ValueError(f"use an integer from 1 to {MAX_VOTES}")
    return int(text)


_REQUEST_PARSERS: OptionParsers = {
    "format": make_choice_parser(INPUT_FORMATS),
    "model": str,
    "votes": _parse_votes,
    "output": make_choice_parser(OUTPUT_FORMATS),
    "logits": parse_boolean,
}
