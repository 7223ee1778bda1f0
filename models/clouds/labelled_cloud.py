"""A point cloud with its predicted labels, and the fields that writers derive from them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from models.array_types import Array
from models.clouds.class_schemes import ClassScheme
from models.clouds.field_names import normalise_field_name
from models.clouds.options import METRES_PER_UNIT
from models.clouds.point_cloud import Fields, PointCloud

INVALID_POINT_COLOUR = (128, 128, 128)
COLOUR_CHANNELS = ("red", "green", "blue")


@dataclass(frozen=True)
class LabelledCloud:
    cloud: PointCloud
    scheme: ClassScheme
    labels: Array  # (N,) int32: an index into `scheme.categories`, or -1 for an invalid point.
    confidence: Array  # (N,) float32
    logits: Array | None
    warnings: list[str]
    metadata: dict[str, Any]  # The result's "model", "input" and "counts" entries.
    preprocessed_xyz: Array | None = None  # (M, 3): the valid points, in metres with z up.

    # The label -1 selects the last entry of each lookup table below.
    def get_raw_ids(self) -> Array:
        """Return each point's raw id as (N,) uint32, with 0 for an invalid point."""
        lookup = [category.raw_ids[0] for category in self.scheme.categories]
        return np.array([*lookup, 0], "<u4").take(self.labels)

    def get_class_colours(self) -> Array:
        """Return each point's class colour as (N, 3) uint8."""
        lookup = [category.colour for category in self.scheme.categories]
        return np.array([*lookup, INVALID_POINT_COLOUR], np.uint8).take(self.labels, axis=0)

    def format_unit_comments(self) -> list[str]:
        """Return the header comment that declares units other than metres in PCD and PLY."""
        units = self.metadata["input"]["units"]
        return [f"units {units}"] if units != "m" and units in METRES_PER_UNIT else []

    def warn_if_crs_is_lost(self, output_format: str) -> None:
        """Append a warning if the input has a CRS, which `output_format` cannot store."""
        if self.cloud.crs:
            self.warnings.append(
                f"{output_format} cannot store the input's coordinate reference system: use las, "
                "laz or e57 output to preserve it"
            )

    def build_colour_fields(self) -> Fields:
        """Return the class colour channels, prefixed with `class_` if the input has colours."""
        prefix = "class_" if self.has_source_colours() else ""
        channels = zip(COLOUR_CHANNELS, self.get_class_colours().T, strict=True)
        return {prefix + name: values for name, values in channels}

    def build_packed_colour_field(self) -> Fields:
        """Return the class colours in the bits of a float32, as PCL and ROS store them.

        The field is `rgb`, or `class_rgb` if the input has packed colours.
        """
        red, green, blue = self.get_class_colours().astype("<u4").T
        has_source_rgb = False
        if name := self.cloud.find_field("rgb", "rgba"):
            packed = np.ascontiguousarray(self.cloud.fields[name])
            has_source_rgb = packed.dtype.itemsize != 4 or self.should_preserve_colours(
                packed.view(np.uint8).reshape(-1, 4)[:, 2::-1]
            )
        return {
            "class_rgb" if has_source_rgb else "rgb": (red << 16 | green << 8 | blue).view("<f4")
        }

    def has_source_colours(self) -> bool:
        """Return whether the input has red, green or blue fields that must be preserved."""
        names = [self.cloud.find_field(name) for name in COLOUR_CHANNELS]
        channels = [self.cloud.fields[name] for name in names if name]
        if len(channels) < 3 or any(channel.dtype.kind == "O" for channel in channels):
            return bool(channels)
        return self.should_preserve_colours(np.stack(channels, axis=1))

    def should_preserve_colours(self, colours: Array) -> bool:
        """Return False if `colours` (N, 3) are all zero, or are a previous run's class colours."""
        label_name = self.cloud.find_field("label")
        if not colours.any() or not label_name or self.cloud.fields[label_name].dtype.kind == "O":
            return bool(colours.any())
        previous = np.full(colours.shape, INVALID_POINT_COLOUR)
        for category in self.scheme.categories:
            previous[self.cloud.fields[label_name] == category.raw_ids[0]] = category.colour
        # LAS scales 8-bit colours to 16 bits.
        return not (np.array_equal(colours, previous) or np.array_equal(colours, previous * 257))

    def build_output_fields(self, colour_fields: Fields) -> Fields:
        """Return the input's fields followed by `label`, `confidence` and `colour_fields`."""
        added = {"label": self.get_raw_ids(), "confidence": self.confidence, **colour_fields}
        replaced_names = {self.cloud.find_field(name) for name in colour_fields}
        retained = {
            name: values for name, values in self.cloud.fields.items() if name not in replaced_names
        }
        names = rename_conflicting_fields(list(retained), list(added))
        return dict(zip(names, retained.values(), strict=True)) | added


def rename_conflicting_fields(names: list[str], reserved_names: list[str]) -> list[str]:
    """Append `_original` to each of `names` that normalises to one of `reserved_names`."""
    used_names, output_names = {name.lower() for name in names}, []
    for name in names:
        if normalise_field_name(name) in reserved_names:
            stem, suffix = f"{name}_original", 1
            name = stem
            while name.lower() in used_names:
                suffix += 1
                name = f"{stem}_{suffix}"
            used_names.add(name.lower())
        output_names.append(name)
    return output_names
