"""Conversion of delimited text to typed columns.

NumPy parses one block of lines at a time. If it rejects a block, the block is parsed again cell
by cell, which handles missing values and locale-specific numbers, or reports the invalid line.
"""

import io
import warnings
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TextIO

import numpy as np

from models.array_types import Array, DType
from models.errors import InputError
from models.tabular.dialect import Dialect, is_blank_line

BLOCK_LENGTH = 2**18  # Characters.
MAX_LINE_LENGTH = 2**16  # Characters.
TEXT_DTYPE: DType = np.dtype(object)


class Line(NamedTuple):
    number: int  # The first line of a file is 1.
    text: str


def open_text(data: bytes, offset: int = 0) -> TextIO:
    """Return a UTF-8 text stream over `data`, starting at byte `offset`."""
    stream = io.BytesIO(data)
    stream.seek(offset)
    return io.TextIOWrapper(stream, "utf-8-sig", errors="replace")


def parse_columns(
    stream: TextIO,
    dialect: Dialect,
    dtypes: Sequence[DType],
    *,
    first_line_number: int,
    numeric_columns: Collection[int],
    header: Sequence[str] = (),
) -> list[Array]:
    """Parse the remaining lines of `stream` into one array for each of `dtypes`.

    A column is promoted to float64 or to text if its cells require that, but text in one of
    `numeric_columns` raises `InputError`. Comments and repetitions of `header` are skipped.
    """
    dtypes, line_number = list(dtypes), first_line_number
    blocks = [[np.empty(0, dtype) for dtype in dtypes]]
    while lines := stream.readlines(BLOCK_LENGTH):
        if max(map(len, lines)) > MAX_LINE_LENGTH:
            raise InputError(
                f"a line after line {line_number} is too long (over {MAX_LINE_LENGTH:,} "
                "characters): write one row on each line"
            )
        block = _parse_block(lines, dialect, dtypes)
        if block is None:
            trailing = (dialect.delimiter or ",;") + "\n"
            stripped = [line.rstrip(trailing) + "\n" for line in lines if not is_blank_line(line)]
            block = _parse_block(stripped, dialect, dtypes)
        if block is None and dialect.delimiter and TEXT_DTYPE not in dtypes:
            block = _parse_block(_fill_empty_cells(lines, dialect.delimiter), dialect, dtypes)
        if block is None:
            block = _parse_cells(lines, dialect, dtypes, line_number, numeric_columns, header)
            dtypes = [column.dtype for column in block]
        blocks.append(block)
        line_number += len(lines)
    return [np.concatenate(chunks) for chunks in zip(*blocks, strict=True)]


def load_rows(lines: list[str], delimiter: str | None, dtype: DType) -> Array | None:
    """Parse `lines` with NumPy, or return None if it rejects them.

    The result has one dimension for a structured `dtype`, and otherwise two.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPy warns about a block with no rows.
            # Without this filter, NumPy before 2.3 truncates 5.5 to 5 in an integer column.
            warnings.simplefilter("error", DeprecationWarning)
            return np.loadtxt(
                lines,
                dtype,
                delimiter=delimiter,
                comments=None,
                quotechar='"',
                ndmin=1 if dtype.names else 2,
            )
    except (ValueError, OverflowError):
        return None


def check_last_row(
    data: bytes, dialect: Dialect, column_count: int, first_line_number: int
) -> None:
    """Reject `data` if its last row is incomplete, without parsing the preceding rows."""
    text = data[-MAX_LINE_LENGTH:].rpartition(b"\n")[2].decode(errors="replace")
    if "\r" in text or is_blank_line(text) or dialect.is_comment(text):
        return
    cell_count = len(dialect.split_line(text))
    if cell_count < column_count and (number := data.count(b"\n") + 1) > first_line_number:
        raise InputError(describe_row_length_error(Line(number, text), cell_count, column_count))


def describe_row_length_error(line: Line, actual_count: int, expected_count: int) -> str:
    return (
        f"line {line.number} has {actual_count} values where {expected_count} were expected "
        f"({line.text.strip()!a:.60}): the file is truncated, or that line is not a data row"
    )


def describe_cell_error(line_number: int, column_index: int, cell: str, expected: str) -> str:
    return (
        f"line {line_number}, column {column_index + 1}: {cell!a:.40} is not {expected}: "
        "correct or remove it"
    )


def _fill_empty_cells(lines: list[str], delimiter: str) -> list[str]:
    """Write "nan" in empty cells, which pandas produces for NaN, so that NumPy can parse them."""
    text = "\n" + "".join(line for line in lines if not is_blank_line(line))
    # The second pass over double delimiters handles overlapping matches.
    for empty_cell in ("\n" + delimiter, delimiter + "\n", delimiter * 2, delimiter * 2):
        text = text.replace(empty_cell, "nan".join(empty_cell))
    return text.split("\n")


def _parse_block(lines: list[str], dialect: Dialect, dtypes: list[DType]) -> list[Array] | None:
    """Parse `lines` on the fast path, or return None if they need `_parse_cells`."""
    has_decimal_comma = dialect.decimal_mark == ","
    if has_decimal_comma or TEXT_DTYPE in dtypes:
        text = "".join(lines)
        if any(marker in text for marker in ("#", "//", "\n%")) or text.count('"') % 2:
            return None
        if has_decimal_comma:
            if "." in text or dialect.delimiter == ",":
                return None
            lines = text.replace(",", ".").split("\n")
    record_dtype = np.dtype([(str(index), dtype) for index, dtype in enumerate(dtypes)])
    records = load_rows(lines, dialect.delimiter, record_dtype)
    if records is None:
        return None
    columns = [records[str(index)] for index in range(len(dtypes))]
    cell_text = "".join("".join(column) for column in columns if column.dtype == TEXT_DTYPE)
    if "\n" in cell_text:
        return None  # NumPy merged the rows between two stray quotes into one cell.
    if has_decimal_comma and "." in cell_text:
        return None  # The replacement changed a comma in a text cell.
    return columns


def _parse_cells(
    lines: list[str],
    dialect: Dialect,
    dtypes: list[DType],
    first_line_number: int,
    numeric_columns: Collection[int],
    header: Sequence[str],
) -> list[Array]:
    rows, line_numbers, column_count = [], [], len(dtypes)
    for number, text in enumerate(lines, first_line_number):
        if is_blank_line(text) or dialect.is_comment(text):
            continue
        cells = dialect.split_line(text)
        if header and cells == header:  # Concatenated files repeat the header.
            continue
        if len(cells) < column_count or any(cells[column_count:]):
            message = describe_row_length_error(Line(number, text), len(cells), column_count)
            raise InputError(message)
        rows.append(cells)
        line_numbers.append(number)
    columns = []
    for index, dtype in enumerate(dtypes):
        cells = [row[index] for row in rows]
        values = [] if dtype == TEXT_DTYPE else [dialect.parse_number(cell) for cell in cells]
        if None in values and index in numeric_columns:
            row = values.index(None)
            mark = "comma" if dialect.decimal_mark == "," else "point"
            expected = f"a number with a decimal {mark}"
            raise InputError(describe_cell_error(line_numbers[row], index, cells[row], expected))
        is_text = dtype == TEXT_DTYPE or None in values
        columns.append(np.array(cells, TEXT_DTYPE) if is_text else _build_column(values, dtype))
    return columns


def _build_column(values: list[Any], dtype: DType) -> Array:
    """Return `values` as `dtype`, or as float64 if an integer `dtype` cannot represent them."""
    if dtype.kind in "iu":
        bounds = np.iinfo(dtype)
        if not all(bounds.min <= value <= bounds.max and value % 1 == 0 for value in values):
            dtype = np.dtype(np.float64)
    with np.errstate(over="ignore"):
        return np.array(values, dtype)
