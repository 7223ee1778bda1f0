"""A streaming reader for a matrix of numbers in delimited text."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np

from models.array_types import Array
from models.errors import InputError
from models.tabular.dialect import COMMENT_PATTERN, Dialect, detect_dialect
from models.tabular.parser import Line, describe_cell_error, describe_row_length_error, load_rows

PREVIEW_LINE_COUNT = 40  # The first data row must be among this many lines.
MAX_ROW_LENGTH = 2**22  # Characters. A row may hold one value for each pixel of an image.
_PADDING = " \t\n,;|`\x1a\u00a0"  # Empty columns, trailing delimiters and the DOS EOF marker.
_DIALECTS = [Dialect(delimiter, mark) for mark in ".," for delimiter in (",", None, ";", "|")]
_DIGITS_PATTERN = re.compile(r"[0-9]+")
_GROUPED_INTEGER_PATTERN = re.compile(r"[1-9][0-9]{0,2}([.,'’ \u00a0\u202f][0-9]{3})+")


class NumericTable:
    """Reads rows of numbers in blocks, skipping titles and comments.

    `name` identifies the source in error messages. `accepts_column_count` returns whether a data
    row may have that many cells, which guides dialect detection.
    """

    def __init__(
        self, stream: TextIO, name: str, accepts_column_count: Callable[[int], bool]
    ) -> None:
        self.name = name
        self._accepts_column_count = accepts_column_count
        self._leading_comment = ""  # numpy.savetxt writes the header as the last leading comment.
        lines = self._iter_lines(stream)
        preview = list(islice(lines, PREVIEW_LINE_COUNT))
        self.dialect = self._detect_dialect([line.text for line in preview])
        start = self._find_first_row(preview)
        header_text = preview[start - 1].text if start else self._leading_comment.lstrip("#%/ ")
        self.header = self.dialect.split_line(header_text)
        first_row = self.dialect.split_line(preview[start].text)
        if _is_numeric_header(first_row, self.dialect):
            self.header, start = first_row, start + 1
            if start < len(preview):
                first_row = self.dialect.split_line(preview[start].text)
        self.column_count = len(first_row)
        # When columns are selected, a row may omit trailing text cells.
        self._min_cell_count = sum(self.dialect.parse_number(c) is not None for c in first_row)
        self._max_cell_count = max(self.column_count, len(self.header))
        self._has_integer_cells = _is_integer_row(first_row)
        self._lines = chain(preview[start:], lines)

    def read_numbers(self, row_count: int, columns: Collection[int] = ()) -> Array:
        """Return the next `row_count` rows, or fewer at the end. An empty cell is NaN.

        If `columns` is not empty, the other columns may hold text, and their values are
        unspecified.
        """
        return self._parse_lines(list(islice(self._lines, row_count)), False, columns)

    def read_counts(self, row_count: int) -> Array:
        """Read as `read_numbers` does, but several times faster if the cells are integers."""
        return self._parse_lines(list(islice(self._lines, row_count)), self._has_integer_cells, ())

    def _iter_lines(self, stream: TextIO) -> Iterator[Line]:
        """Yield each line that is neither blank nor a comment, without its padding."""
        has_content = False
        for number, text in enumerate(iter(lambda: stream.readline(MAX_ROW_LENGTH), ""), 1):
            if "\0" in text:
                raise InputError(f"{self.name} is binary, or text in UTF-16: save it as UTF-8")
            if len(text) == MAX_ROW_LENGTH:
                raise InputError(
                    f"{self.name}, line {number} is too long ({MAX_ROW_LENGTH:,} characters or "
                    "more): write one row on each line"
                )
            text = text.strip(_PADDING).removeprefix('"",')
            if COMMENT_PATTERN.match(text):
                if not has_content:
                    self._leading_comment = text
            elif text.strip(_PADDING + '"'):
                has_content = True
                yield Line(number, text)

    def _detect_dialect(self, lines: list[str]) -> Dialect:
        has_semicolons = bool(lines) and ";" in lines[-1]  # Then a comma is not the delimiter.
        candidates = [d for d in _DIALECTS if (d.delimiter == ";") == has_semicolons]
        return detect_dialect(lines, candidates, self._score_row)

    def _score_row(self, dialect: Dialect, cells: list[str]) -> float:
        """Return the numeric fraction of the first 32 `cells`, or 0 for a wrong cell count."""
        if not self._accepts_column_count(len(cells)):
            return 0
        return dialect.count_numbers(cells[:32]) / len(cells[:32])

    def _find_first_row(self, preview: list[Line]) -> int:
        for index, line in enumerate(preview):
            if self._score_row(self.dialect, self.dialect.split_line(line.text)) >= 0.5:
                return index
        content = f"it starts with {preview[0].text!a:.60}" if preview else "it is empty"
        raise InputError(f"{self.name} has no row of numbers of the expected length: {content}")

    def _parse_lines(self, lines: list[Line], as_integers: bool, columns: Collection[int]) -> Array:
        if not lines:
            return np.empty((0, self.column_count))
        texts = [line.text for line in lines]
        if self.dialect.decimal_mark == "," and self.dialect.delimiter != "," and not as_integers:
            # A point is a thousands separator here, and "?" sends its line to the slow path.
            texts = [text.replace(".", "?").replace(",", ".") for text in texts]
        dtype = np.dtype(np.uint16 if as_integers else np.float64)
        values = load_rows(texts, self.dialect.delimiter, dtype)
        if values is not None and values.shape == (len(lines), self.column_count):
            return values
        if len(lines) == 1:
            return np.array([self._parse_cells(lines[0], as_integers, columns)], np.float64)
        return np.concatenate([self._parse_lines([line], as_integers, columns) for line in lines])

    def _parse_cells(self, line: Line, as_integers: bool, columns: Collection[int]) -> list[float]:
        cells = self.dialect.split_line(line.text)
        if columns and self._min_cell_count <= len(cells) <= self._max_cell_count:
            cells += [""] * self.column_count
            cells = [cells[index] if index in columns else "" for index in range(self.column_count)]
        elif len(cells) != self.column_count:
            message = describe_row_length_error(line, len(cells), self.column_count)
            raise InputError(f"{self.name}, {message} (the first row sets the expected count)")
        values = []
        for index, cell in enumerate(cells):
            if as_integers and len(cell) > 4 and _GROUPED_INTEGER_PATTERN.fullmatch(cell):
                cell = "".join(_DIGITS_PATTERN.findall(cell))
            is_digits = cell.isascii() and cell.isdigit()
            value = float(cell) if is_digits else self.dialect.parse_number(cell)
            if value is None or (as_integers and value % 1):
                expected = "an integer, unlike the first row's cells" if as_integers else "a number"
                message = describe_cell_error(line.number, index, cell, expected)
                raise InputError(f"{self.name}, {message}")
            values.append(value)
        return values


@contextmanager
def open_numeric_table(
    path: Path, accepts_column_count: Callable[[int], bool]
) -> Iterator[NumericTable]:
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        yield NumericTable(stream, str(path), accepts_column_count)


def _is_numeric_header(cells: list[str], dialect: Dialect) -> bool:
    """Return whether `cells` are evenly spaced labels, such as pandas' 0, 1, 2 or bin times."""
    values = np.array([dialect.parse_number(cell) for cell in cells], np.float64)
    steps = np.diff(values)
    is_even = len(cells) >= 16 and steps[0] > 0 and np.allclose(steps, steps[0], rtol=0.02, atol=0)
    return bool(is_even and values[0] in (0, steps[0]))


def _is_integer_row(cells: list[str]) -> bool:
    """Return whether `cells` are integers, so that a point or comma can only group thousands."""
    return all(
        _DIGITS_PATTERN.fullmatch(cell) or _GROUPED_INTEGER_PATTERN.fullmatch(cell)
        for cell in cells
    ) and any(_DIGITS_PATTERN.fullmatch(cell) for cell in cells[2:])
