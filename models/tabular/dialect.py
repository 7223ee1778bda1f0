"""The delimiter, decimal mark, comment syntax and number syntax of delimited text."""

import csv
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

DELIMITERS = (";", "\t", ",", "|", None)  # In order of preference. None is any whitespace.
INTEGER_PATTERN = re.compile(r"[-+]?[0-9]{1,20}")
_SPREADSHEET_ERROR = r"#(N/?[A-Z]\b|[^\s,;|]{2,15}[!?])"  # #N/A, #REF! and their translations.
COMMENT_PATTERN = re.compile(rf'\s*"?(?!{_SPREADSHEET_ERROR})(#|//|%)')
# A comment marker followed by whitespace cannot be the start of a row identifier such as "#12".
UNAMBIGUOUS_COMMENT_PATTERN = re.compile(r'\s*"?(#+|//|%)\s')
_MISSING_VALUE_PATTERN = re.compile(
    rf"(?i)|-|n/?a|null|none|{_SPREADSHEET_ERROR}|[-+]?nan(\(\w*\))?|-?1[.,]#(qnan|ind)0*"
)
_INFINITY_PATTERN = re.compile(r"(?i)[-+]?inf(inity)?")
_NO_BREAK_GROUP_PATTERN = re.compile(r"(?<=[0-9])[\u00a0\u202f](?=[0-9]{3}(?![0-9]))")
_COMMON_GROUP_SEPARATORS = "'’\u00a0\u202f"  # Thousands separators in every dialect.


@dataclass(frozen=True)
class Dialect:
    """The rules that split a line into cells and convert a cell to a number."""

    delimiter: str | None = None  # None is any run of whitespace.
    decimal_mark: str = "."
    numeric_columns: tuple[int, ...] = (0, 1, 2)  # These hold a number in every data row.

    def split_line(self, line: str) -> list[str]:
        """Return the cells of `line`, without quotes or surrounding whitespace."""
        if self.delimiter is None:
            line = line.strip().rstrip(",;").replace("\t", " ")
            if not line.isascii() and " " in line:  # `str.split` also splits at no-break spaces.
                line = _NO_BREAK_GROUP_PATTERN.sub("'", line)
        if '"' not in line:
            return [cell.strip() for cell in line.split(self.delimiter)]
        cells = next(csv.reader([line], delimiter=self.delimiter or " ", skipinitialspace=True))
        return [cell.strip() for cell in cells]

    def parse_number(self, cell: str) -> int | float | None:
        """Return the value of `cell`: NaN for a missing value, and None for non-numeric text."""
        cell = self._standardise_symbols(cell)
        if INTEGER_PATTERN.fullmatch(cell):
            return int(cell)
        if self._number_pattern.fullmatch(cell):
            return float(self.normalise_number(cell))
        if _MISSING_VALUE_PATTERN.fullmatch(cell):
            return math.nan
        return float(cell) if _INFINITY_PATTERN.fullmatch(cell) else None

    def normalise_number(self, cell: str) -> str:
        """Rewrite `cell` with a decimal point and no thousands separators, keeping every digit."""
        return self._standardise_symbols(cell).translate(self._normalisation_table)

    def count_numbers(self, cells: Iterable[str]) -> int:
        """Return the number of numeric `cells`. Empty cells and dashes do not count."""
        return sum(cell not in ("", "-") and self.parse_number(cell) is not None for cell in cells)

    def is_data_row(self, cells: Sequence[str]) -> bool:
        """Return whether each of `numeric_columns` holds a number or a missing value."""
        return all(
            index < len(cells) and self.parse_number(cells[index]) is not None
            for index in self.numeric_columns
        )

    def is_comment(self, line: str) -> bool:
        """Return whether `line` is a comment, and not a data row with an identifier like "#12"."""
        if not COMMENT_PATTERN.match(line) and not line.lstrip(' "').startswith("#"):
            return False
        cells = self.split_line(line)
        has_data = self.is_data_row(cells) and any(cells[index] for index in self.numeric_columns)
        return not has_data or bool(UNAMBIGUOUS_COMMENT_PATTERN.match(line))

    def _standardise_symbols(self, cell: str) -> str:
        """Replace a typographic minus, and mark spaces that can only separate thousands."""
        if " " in cell and self.decimal_mark in cell:
            cell = cell.replace(" ", "\u00a0")
        return cell.replace("−", "-")

    @cached_property
    def _group_separators(self) -> str:
        # If a space separated thousands, "100,5 200,5" would parse as three comma-separated cells.
        space = "" if self.delimiter == "," else " "
        return _COMMON_GROUP_SEPARATORS + space + ("," if self.decimal_mark == "." else ".")

    @cached_property
    def _number_pattern(self) -> re.Pattern[str]:
        integer_part = rf"([0-9]+|[1-9][0-9]{{0,2}}([{self._group_separators}][0-9]{{3}})+)"
        fraction = rf"[{self.decimal_mark}][0-9]+"
        return re.compile(rf"[-+]?({integer_part}({fraction}|\.)?|{fraction})([eE][-+]?[0-9]+)?")

    @cached_property
    def _normalisation_table(self) -> dict[int, int | None]:
        return str.maketrans(self.decimal_mark, ".", self._group_separators)


def detect_dialect(
    lines: Sequence[str],
    candidates: Iterable[Dialect],
    score_row: Callable[[Dialect, list[str]], float],
    min_columns: int = 0,
) -> Dialect:
    """Return the candidate with the highest sum of `score_row` over `lines`.

    Ties go to a candidate that splits some line into at least `min_columns` cells, and then to
    the earliest candidate.
    """

    def score_dialect(dialect: Dialect) -> tuple[float, bool]:
        rows = [dialect.split_line(line) for line in lines]
        total_score = sum(score_row(dialect, row) for row in rows)
        return total_score, any(len(row) >= min_columns for row in rows)

    return max(candidates, key=score_dialect)


def is_blank_line(line: str) -> bool:
    """Return whether `line` holds only whitespace, delimiters, quotes or the DOS EOF marker."""
    return not line.strip(' \t\n,;|"\x1a\u00a0')
