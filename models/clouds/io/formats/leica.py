"""Leica's text formats PTX and PTS, which may contain several scans."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from models.array_types import Array
from models.clouds.io.formats.text import read_text
from models.clouds.io.size_checks import check_declared_size
from models.clouds.options import CloudLimits, SensorOptions
from models.clouds.point_cloud import PointCloud, add_scan_indices
from models.errors import InputError
from models.tabular.dialect import is_blank_line
from models.tabular.parser import MAX_LINE_LENGTH, Line, load_rows, open_text

_COLUMN_NAMES = ("x", "y", "z", "intensity", "red", "green", "blue")
_PTX_ROW_NAMES = {
    3: _COLUMN_NAMES[:3],
    4: _COLUMN_NAMES[:4],
    7: _COLUMN_NAMES,
    10: (*_COLUMN_NAMES, "nx", "ny", "nz"),
}
# The number of values in each header line: the grid size, the scanner's position, its three axes,
# and the transform from the scanner's frame to the registered frame.
_PTX_HEADER_LENGTHS = (1, 1, 3, 3, 3, 3, 4, 4, 4, 4)
_ROWS_PER_BLOCK = 2**13
_PTS_COUNT_PATTERN = re.compile(rb"\n[ \t]*([0-9]{1,18})[ \t]*(?=\n)")


def read_ptx(data: bytes, sensor: SensorOptions, limits: CloudLimits) -> PointCloud:
    """Return the points of all scans in the registered frame. Missing returns stay (0, 0, 0)."""
    stream = open_text(data)
    texts = enumerate(iter(lambda: stream.readline(MAX_LINE_LENGTH), ""), 1)
    lines = (Line(number, text) for number, text in texts if not is_blank_line(text))
    blocks, scan_sizes, total_count = [], [], 0
    while header_lines := list(islice(lines, len(_PTX_HEADER_LENGTHS))):
        point_count, transform = _parse_ptx_header(header_lines)
        total_count += point_count
        check_declared_size(total_count, total_count * len("0 0 0"), len(data))
        limits.check_points(total_count)
        for block in _iter_ptx_blocks(lines, point_count):
            return_mask = block[:, :3].any(axis=1)
            with np.errstate(all="ignore"):  # The transform applies to row vectors.
                registered = block[return_mask, :3] @ transform[:3, :3] + transform[3, :3]
            block[return_mask, :3] = registered
            blocks.append(block)
        scan_sizes.append(point_count)
    table = _stack_blocks(blocks)
    fields = dict(zip(_PTX_ROW_NAMES[table.shape[1]], table.T, strict=True))
    for name in fields.keys() & _COLUMN_NAMES[4:]:
        if np.isin(fields[name], np.arange(256)).all():
            fields[name] = fields[name].astype(np.uint8)
    return PointCloud("ptx", add_scan_indices(fields, scan_sizes))


def read_pts(data: bytes, sensor: SensorOptions, limits: CloudLimits) -> PointCloud:
    """Read delimited text in which a line with a point count precedes each scan."""
    content = data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    preamble, *sections = _PTS_COUNT_PATTERN.split(b"\n" + content + b"\n")
    if preamble.strip() or not sections:  # Other programs use this suffix for any text cloud.
        return replace(read_text(data, sensor, limits), format="pts")
    declared_sizes, bodies = list(map(int, sections[::2])), sections[1::2]
    # Each count line becomes an empty line, which preserves the line numbers in messages.
    text = b"\n".join([preamble, *bodies])[1:]
    first_row = text.lstrip()[:MAX_LINE_LENGTH].partition(b"\n")[0]
    if not sensor.columns and len(first_row.split()) == len(_COLUMN_NAMES):
        sensor = replace(sensor, columns=_COLUMN_NAMES)
    cloud = replace(read_text(text, sensor, limits), format="pts")
    if len(cloud) == sum(declared_sizes):
        cloud.fields = add_scan_indices(cloud.fields, declared_sizes)
    else:
        cloud.warnings.append(
            f"the PTS file declares {sum(declared_sizes):,} points, but contains {len(cloud):,}"
        )
    return cloud


def _parse_ptx_header(lines: list[Line]) -> tuple[int, Array]:
    """Return a scan's point count and its 4 × 4 transform."""
    rows = [_parse_values(line) for line in lines]
    for line, row, expected_length in zip(lines, rows, _PTX_HEADER_LENGTHS, strict=False):
        is_valid = len(row) == expected_length and np.isfinite(row).all()
        if not is_valid or (expected_length == 1 and (row[0] < 0 or row[0] % 1)):
            raise InputError(
                f"line {line.number} ({line.text.strip()!a:.60}) is not the PTX header line that "
                f"was expected there, with {expected_length} values: correct the scan's column and "
                "row counts, or set format="
            )
    if len(rows) < len(_PTX_HEADER_LENGTHS):
        raise InputError(f"the PTX header at line {lines[0].number} is truncated")
    return int(rows[0][0]) * int(rows[1][0]), np.array(rows[6:])


def _iter_ptx_blocks(lines: Iterator[Line], point_count: int) -> Iterator[Array]:
    for start in range(0, point_count, _ROWS_PER_BLOCK):
        expected_count = min(_ROWS_PER_BLOCK, point_count - start)
        block_lines = list(islice(lines, expected_count))
        if len(block_lines) < expected_count:
            raise InputError(
                f"the PTX header declares {point_count:,} points, but the scan has "
                f"{start + len(block_lines):,}: the file is truncated"
            )
        block = load_rows([line.text for line in block_lines], None, np.dtype(np.float64))
        if block is None or block.shape[1] not in _PTX_ROW_NAMES:
            # Some programs omit the colour of a missing return.
            block = _stack_blocks([_parse_ptx_row(line) for line in block_lines])
        yield block


def _parse_ptx_row(line: Line) -> Array:
    values = _parse_values(line)
    if len(values) not in _PTX_ROW_NAMES:
        raise InputError(
            f"line {line.number} has {len(values)} values ({line.text.strip()!a:.60}), but a PTX "
            "point has 3, 4, 7 or 10: the scan is truncated, or that line is not a point"
        )
    return np.array([values])


def _parse_values(line: Line) -> list[float]:
    try:
        return [float(cell) for cell in line.text.replace(",", ".").split()]
    except ValueError:
        raise InputError(
            f"line {line.number} ({line.text.strip()!a:.60}) must contain only numbers that are "
            "separated by spaces: correct it, or set format="
        ) from None


def _stack_blocks(blocks: list[Array]) -> Array:
    """Concatenate the rows of `blocks`, with zeros in the columns that a block lacks."""
    table = np.zeros((sum(map(len, blocks)), max((b.shape[1] for b in blocks), default=3)))
    start = 0
    for block in blocks:
        table[start : start + len(block), : block.shape[1]] = block
        start += len(block)
    return table
