"""The body of an ASCII PCD or PLY file, whose header declares the types and the point count."""

from collections.abc import Sequence

import numpy as np

from models.array_types import Array, DType
from models.clouds.field_names import find_axis_names
from models.errors import InputError
from models.tabular.dialect import Dialect
from models.tabular.parser import check_last_row, open_text, parse_columns

_MAX_ROUNDING_ERROR = 0.002  # In the file's units.


def parse_ascii_body(
    data: bytes, offset: int, dtypes: Sequence[DType], names: list[str], declared_count: int
) -> list[Array]:
    """Parse exactly `declared_count` rows, starting at byte `offset`, into columns."""
    axis_indices = map(names.index, find_axis_names(names) or ())
    float32_axes = [index for index in axis_indices if dtypes[index] == np.float32]
    dtypes = [
        np.dtype(np.float64) if index in float32_axes else dtype
        for index, dtype in enumerate(dtypes)
    ]
    first_line_number = data.count(b"\n", 0, offset) + 1
    data = data.rstrip(b"\0")
    row_count = data.count(b"\n", offset) + 1  # An upper bound, until the rows are parsed.
    if row_count >= declared_count:
        check_last_row(data, Dialect(), len(dtypes), first_line_number)
        columns = parse_columns(
            open_text(data, offset),
            Dialect(),
            dtypes,
            first_line_number=first_line_number,
            numeric_columns=range(len(dtypes)),
        )
        if (row_count := len(columns[0])) == declared_count:
            return _narrow_to_float32(columns, float32_axes)
    cause = "it is truncated" if row_count < declared_count else "the header is wrong"
    raise InputError(
        f"the header declares {declared_count:,} points, but the file has {row_count:,}: {cause}"
    )


def _narrow_to_float32(columns: list[Array], indices: list[int]) -> list[Array]:
    """Cast the columns at `indices` to float32, unless that loses significant precision.

    Headers often declare `float` for UTM coordinates, which float32 cannot represent accurately.
    """
    with np.errstate(all="ignore"):
        narrowed = {index: columns[index].astype(np.float32) for index in indices}
        for index, values in narrowed.items():
            if ((abs(values - columns[index]) > _MAX_ROUNDING_ERROR) & (abs(values) < 1e12)).any():
                return columns
    return [narrowed.get(index, column) for index, column in enumerate(columns)]
