"""Reading of delimited text clouds, as scanner software, spreadsheets and scripts write them."""

import re
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from models.array_types import Array, DType
from models.clouds.field_names import (
    INTENSITY_NAMES,
    deduplicate_names,
    find_axis_names,
    find_field_name,
)
from models.clouds.io.columns import build_unnamed_cloud, get_requested_names
from models.clouds.io.text_dialect import check_space_grouping, detect_cloud_dialect
from models.clouds.io.text_header import TextHeader, parse_text_header
from models.clouds.options import MAX_FIELDS, CloudLimits, SensorOptions
from models.clouds.point_cloud import Fields, PointCloud, build_fields
from models.clouds.units import find_units_in_comments
from models.errors import InputError
from models.tabular.dialect import (
    INTEGER_PATTERN,
    UNAMBIGUOUS_COMMENT_PATTERN,
    Dialect,
    is_blank_line,
)
from models.tabular.multiline import join_multiline_cells, restore_line_breaks
from models.tabular.parser import (
    MAX_LINE_LENGTH,
    TEXT_DTYPE,
    Line,
    check_last_row,
    open_text,
    parse_columns,
)

PREVIEW_LINE_COUNT = 200  # The first point must be among this many non-blank lines.
_EMPTY_ROW_PATTERN = re.compile(rb"\n[,;\t]{2,}\r*(?=\n)")
_LOSSY_NUMBER_PATTERN = re.compile(r"0[0-9]+|[-+]?([0-9]\.?){16,}")  # Leading zeros or 16 digits.

type Rows = list[list[str]]


@dataclass(frozen=True)
class _Schema:
    """The column layout of a text cloud, inferred from a sample of its rows."""

    header: TextHeader
    first_line_number: int  # The line of the first point.
    names: list[str]  # Empty if the columns are unnamed.
    has_index_column: bool
    dtypes: list[DType]
    filled_columns: list[int]  # The columns with a name or a sampled value.
    numeric_columns: list[int]  # The columns in which text is an error.
    verbatim_columns: list[int]  # The columns whose text a numeric dtype cannot reproduce.


def read_text(data: bytes, sensor: SensorOptions, limits: CloudLimits) -> PointCloud:
    if b"\0" in data[:4096]:
        raise InputError(
            "this file is binary, or text in UTF-16: save it as UTF-8, or set format= to its format"
        )
    joined_data = join_multiline_cells(data)
    has_multiline_cells, data = joined_data is not data, joined_data
    line_count = data.count(b"\n") or data.count(b"\r")
    if line_count > limits.max_points:
        blank_line_count = data.count(b"\n\n") + data.count(b"\n\r\n")
        limits.check_points(line_count - blank_line_count - PREVIEW_LINE_COUNT)
    preview = _read_preview(data)
    schema = _infer_schema(data, preview, sensor)
    check_last_row(data, schema.header.dialect, len(schema.dtypes), schema.first_line_number)
    columns = _parse_body(data, schema)
    limits.check_points(len(columns[0]))
    if has_multiline_cells:
        columns = [restore_line_breaks(c) if c.dtype == TEXT_DTYPE else c for c in columns]

    # A column that the sample left empty has the text dtype, and is a field only if it has content.
    indices = schema.filled_columns + [
        index
        for index, column in enumerate(columns)
        if index not in schema.filled_columns and any(map(str.strip, column))
    ]
    if schema.names:
        indices.sort()
        cloud = PointCloud("txt", {schema.names[index]: columns[index] for index in indices})
    else:
        value_indices = indices[1:] if schema.has_index_column else indices
        cloud = build_unnamed_cloud("txt", [columns[index] for index in value_indices], sensor)
        if schema.has_index_column:
            cloud.fields = build_fields([("index", columns[0]), *cloud.fields.items()])
    if schema.verbatim_columns:
        field_names = dict(zip(indices, cloud.fields, strict=True))
        cloud.source = partial(_read_verbatim_fields, data, schema, field_names)
    preamble = (line.text for line in preview if line.number < schema.first_line_number)
    cloud.units = find_units_in_comments(preamble)
    cloud.warnings += schema.header.warnings + _check_empty_rows(data, len(cloud))
    return cloud


def _read_preview(data: bytes) -> list[Line]:
    stream = open_text(data)
    texts = iter(lambda: stream.readline(MAX_LINE_LENGTH), "")
    lines = (Line(number, text) for number, text in enumerate(texts, 1) if not is_blank_line(text))
    preview = []
    for line in islice(lines, PREVIEW_LINE_COUNT):
        delimiter_count = len(re.findall(r"[\s,;|]+", line.text))
        if len(line.text) == MAX_LINE_LENGTH or delimiter_count > 2 * MAX_FIELDS:
            raise InputError(f"line {line.number} is too long: write one point on each line")
        preview.append(line)
    return preview


def _sample_lines(data: bytes, preview: list[Line]) -> list[str]:
    """Sample the entire file, because an organised sweep may start with thousands of zero rows."""
    lines = [line.text for line in preview if not UNAMBIGUOUS_COMMENT_PATTERN.match(line.text)]
    lines = lines[-30:]
    if len(preview) == PREVIEW_LINE_COUNT:
        for offset in range(len(data) // 50, len(data), len(data) // 50):
            complete_lines = data[offset : offset + 2048].splitlines()[1:-1]
            lines += [line.decode(errors="replace") for line in complete_lines[:1]]
    return [line for line in lines if not UNAMBIGUOUS_COMMENT_PATTERN.match(line)]


def _infer_schema(data: bytes, preview: list[Line], sensor: SensorOptions) -> _Schema:
    sampled_lines = _sample_lines(data, preview)
    dialect = detect_cloud_dialect(sampled_lines, [line.text for line in preview])
    header = parse_text_header(preview, dialect, sensor)
    dialect = header.dialect
    if dialect.delimiter is None and not header.names and not sensor.columns:
        check_space_grouping([line.text for line in header.data_lines])
    rows = [dialect.split_line(line.text) for line in header.data_lines]
    if rows and len(preview) == PREVIEW_LINE_COUNT:  # A column may be empty in the first rows.
        sampled = [dialect.split_line(t) for t in sampled_lines if not dialect.is_comment(t)]
        rows += [row for row in sampled if len(row) >= len(rows[0]) and dialect.is_data_row(row)]
    column_count = _count_columns(header, rows, sensor)
    names = header.names[:column_count]
    has_index = header.has_index_column and len(sensor.columns or ()) != column_count
    if sensor.columns and not has_index and not find_axis_names(names):
        names = get_requested_names(sensor, column_count)
    names = deduplicate_names(name or f"column{index + 1}" for index, name in enumerate(names))
    indices = range(column_count)
    filled = [index for index in indices if not rows or _has_content([header.names, *rows], index)]
    numeric = _find_numeric_columns(names, rows, dialect) if names else filled[has_index:][:3]
    dtypes = [_infer_dtype(rows, index, dialect, index in numeric) for index in indices]
    verbatim = [
        index
        for index in indices
        if index not in numeric and dtypes[index] != TEXT_DTYPE and _is_lossy(rows, index, dialect)
    ]
    if header.data_lines:
        first_line_number = header.data_lines[0].number
    else:
        first_line_number = preview[-1].number + 1 if preview else 1
    return _Schema(header, first_line_number, names, has_index, dtypes, filled, numeric, verbatim)


def _parse_body(data: bytes, schema: _Schema) -> list[Array]:
    stream = open_text(data)
    for _ in range(schema.first_line_number - 1):
        stream.readline()
    return parse_columns(
        stream,
        schema.header.dialect,
        schema.dtypes,
        first_line_number=schema.first_line_number,
        numeric_columns=schema.numeric_columns,
        header=schema.header.names,
    )


def _check_empty_rows(data: bytes, point_count: int) -> list[str]:
    """Report rows of only delimiters: a spreadsheet's empty rows, or NaN points from pandas."""
    end = len(data.rstrip(b",;\t\r\n"))
    empty_count = sum(1 for _ in _EMPTY_ROW_PATTERN.finditer(data, 0, end))
    if not empty_count:
        return []
    hint = "if they are points with no return, write nan in them (na_rep='nan' in pandas)"
    is_double_spaced = abs(empty_count - point_count) <= 2
    if empty_count > max(100, point_count / 20) and not is_double_spaced:
        raise InputError(
            f"{empty_count:,} rows among the points are empty, which is ambiguous: {hint}, so that "
            "the labels stay aligned with the rows; otherwise delete them"
        )
    return [f"{empty_count:,} empty rows were skipped and get no label: {hint}"]


def _count_columns(header: TextHeader, rows: Rows, sensor: SensorOptions) -> int:
    if not rows:
        return len(header.names or sensor.columns or "xyz")
    first_line = header.data_lines[0]
    value_count = max(index + 1 for index, cell in enumerate(rows[0]) if cell)
    column_count = len(header.names or rows[0])
    if _may_split_decimal_commas(header, rows, value_count, sensor):
        raise InputError(
            f"line {first_line.number} ({first_line.text.strip()!a:.60}) is ambiguous, because its "
            "commas may separate both decimals and columns: save the file with semicolons or with "
            "decimal points or, if the values are integers, name them with columns="
        )
    if value_count > column_count:
        raise InputError(
            f"the header names {column_count} columns, but line {first_line.number} has "
            f"{value_count} values: name every column"
        )
    # A trailing delimiter in the header or in every row does not add a column.
    while column_count > value_count and not _has_content([header.names, *rows], column_count - 1):
        column_count -= 1
    if column_count > MAX_FIELDS:
        raise InputError(f"the file has {column_count:,} columns, and the limit is {MAX_FIELDS:,}")
    return column_count


def _may_split_decimal_commas(
    header: TextHeader, rows: Rows, value_count: int, sensor: SensorOptions
) -> bool:
    """Return whether `rows` may be decimal-comma numbers that were split at every comma."""
    cells = (cell for row in rows for cell in row if cell)
    if header.dialect.delimiter != "," or not all(map(INTEGER_PATTERN.fullmatch, cells)):
        return False
    if header.names:
        return value_count > len(header.names)
    cell_count = len(rows[0])
    is_ragged = len({len(row) for row in rows}) > 1 and cell_count > 3
    has_signed_fraction = any(cell.startswith("-") for row in rows for cell in row[1:6:2])
    is_paired = cell_count >= 6 and cell_count % 2 == 0 and not has_signed_fraction
    return not sensor.columns and (is_ragged or is_paired)


def _has_content(rows: Rows, column_index: int) -> bool:
    return any(row[column_index] for row in rows if column_index < len(row))


def _find_numeric_columns(names: list[str], rows: Rows, dialect: Dialect) -> list[int]:
    """Return the axis columns, and the intensity column unless it holds mostly text."""
    indices = [names.index(name) for name in find_axis_names(names) or ()]
    if name := find_field_name(names, INTENSITY_NAMES):
        index = names.index(name)
        cells = [row[index] for row in rows if index < len(row) and row[index]]
        if 2 * dialect.count_numbers(cells) >= len(cells):
            indices.append(index)
    return indices


def _infer_dtype(rows: Rows, column_index: int, dialect: Dialect, is_numeric: bool) -> DType:
    """Infer a column's dtype. Integers stay int64, because float64 would round nanosecond times."""
    if is_numeric or not rows:
        return np.dtype(np.float64)
    values = [dialect.parse_number(row[column_index]) for row in rows if column_index < len(row)]
    if None in values or not _has_content(rows, column_index):
        return TEXT_DTYPE
    return np.dtype(np.int64 if all(type(value) is int for value in values) else np.float64)


def _is_lossy(rows: Rows, column_index: int, dialect: Dialect) -> bool:
    """Return whether parsing a column loses digits, as in 007 or 1700000000.123456789."""
    cells = (dialect.normalise_number(row[column_index]) for row in rows if column_index < len(row))
    return any(
        _LOSSY_NUMBER_PATTERN.fullmatch(cell) and repr(float(cell)) != cell for cell in cells
    )


def _read_verbatim_fields(data: bytes, schema: _Schema, field_names: dict[int, str]) -> Fields:
    """Parse `schema.verbatim_columns` again as text. Only the CSV writer needs this."""
    dialect, indices = schema.header.dialect, schema.verbatim_columns
    dtypes = [TEXT_DTYPE if i in indices else dtype for i, dtype in enumerate(schema.dtypes)]
    columns = _parse_body(data, replace(schema, dtypes=dtypes))

    def normalise_cell(cell: str) -> str:
        is_text = dialect.parse_number(cell.strip()) is None
        return cell if is_text else dialect.normalise_number(cell.strip())

    return {
        field_names[index]: np.array(list(map(normalise_cell, columns[index])), TEXT_DTYPE)
        for index in indices
    }
