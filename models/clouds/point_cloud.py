"""A point cloud as its file stores it, with every field in its original order and precision."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from models.array_types import Array
from models.clouds.field_names import (
    deduplicate_names,
    find_axis_names,
    find_field_name,
    format_names,
)
from models.clouds.units import Units
from models.errors import InputError
from models.geometry.sampling import sample_rows

type Fields = dict[str, Array]  # Each array is (N,), or (N, K) for a vector field.

SCAN_INDEX_FIELD = "scan_index"


@dataclass
class PointCloud:
    format: str
    fields: Fields
    units: Units | None = None  # The units that the file declares.
    withheld_mask: Array | None = None  # (N,) bool: the rows that the file marks as invalid.
    source: Any = None  # Format-specific data that the writer of the same format preserves.
    warnings: list[str] = field(default_factory=list)
    # The unit vector that the file declares as up, in its own axes after conversion to metres.
    declared_up: tuple[float, float, float] | None = None
    crs: str | None = None  # The coordinate reference system, as WKT or an authority code.

    def __len__(self) -> int:
        return len(next(iter(self.fields.values())))

    def find_field(self, *candidates: str) -> str | None:
        """Return the name of the first scalar field that matches one of `candidates`."""
        return find_field_name(self._list_scalar_fields(), candidates)

    def get_axis_names(self) -> list[str]:
        """Return the names of the x, y and z fields, or raise `InputError`."""
        axis_names = find_axis_names(self._list_scalar_fields())
        if axis_names is None:
            raise InputError(
                f"the cloud needs fields named x, y and z, but has {format_names(self.fields)}: "
                "rename them or, for bin, npy and text files, name the columns with columns="
            )
        return axis_names

    def _list_scalar_fields(self) -> list[str]:
        return [name for name, values in self.fields.items() if values.ndim == 1]


def build_fields(columns: Sequence[tuple[str, Array]]) -> Fields:
    """Return the (name, values) pairs as fields, with a numeric suffix on duplicate names."""
    names = deduplicate_names(name for name, _ in columns)
    return dict(zip(names, (values for _, values in columns), strict=True))


def add_scan_indices(fields: Fields, scan_sizes: Sequence[int]) -> Fields:
    """Return `fields` with the index of each point's scan, if there are several scans."""
    if len(scan_sizes) <= 1:
        return fields
    indices = np.repeat(np.arange(len(scan_sizes), dtype=np.uint32), scan_sizes)
    return build_fields([*fields.items(), (SCAN_INDEX_FIELD, indices)])


def unpack_records(records: Array) -> Fields:
    """Return a view of each field of the structured array `records`."""
    return {name: records[name] for name in records.dtype.names or ()}


def pack_records(fields: Fields) -> Array:
    """Copy `fields` into one packed, little-endian structured array."""
    layout = [
        (name, values.dtype.newbyteorder("<"), values.shape[1:]) for name, values in fields.items()
    ]
    records = np.empty(len(next(iter(fields.values()))), layout)
    for name, values in fields.items():
        records[name] = values
    return records


def is_increasing_sequence(values: Array) -> bool:
    """Return whether `values` increase with the row index, as a timestamp or a counter does."""
    if len(values) < 1000:
        return False
    sample = values[:: len(values) // 256]
    return bool((sample[1:] >= sample[:-1]).all() and len(np.unique(sample)) > 8)


def subsample_rows(values: Array, max_rows: int) -> Array:
    """Return at most `max_rows` rows of `values`, and all of them in order if they fit."""
    return values if len(values) <= max_rows else sample_rows(values, max_rows)
