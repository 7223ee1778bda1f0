"""Selection of the dialect of a text cloud, and rejection of ambiguous number formats."""

import re
from statistics import median_low

from models.clouds.field_names import find_axis_names
from models.errors import InputError
from models.tabular.dialect import DELIMITERS, Dialect, detect_dialect

_DIALECTS = [Dialect(delimiter, mark) for delimiter in DELIMITERS for mark in ".,"]
_AMBIGUOUS_COMMA_PATTERN = re.compile(r"[-+−]?[1-9][0-9]{0,2},[0-9]{3}")
_SPACE_GROUPED_PATTERN = re.compile(r"\s*([-+]?[1-9][0-9]{0,2})( [0-9]{3})+[.,][0-9]")
_MAX_HEADER_LINES = 30


def detect_cloud_dialect(sampled_lines: list[str], leading_lines: list[str]) -> Dialect:
    """Return the dialect of `sampled_lines`. A header may be among `leading_lines`.

    The default is the dialect that yields the most numbers. That favours splitting at spaces, also
    inside cells such as "tree 0" and "512 062,094", so other evidence takes precedence.
    """
    default = detect_dialect(sampled_lines, _DIALECTS, Dialect.count_numbers, min_columns=3)
    dialect = _select_by_structure(default, sampled_lines, leading_lines) or default
    _check_commas(dialect, sampled_lines)
    return dialect


def check_space_grouping(rows: list[str]) -> None:
    """Reject space-delimited `rows` that appear to start with a number such as "512 062.094"."""
    matches = [match for row in rows if (match := _SPACE_GROUPED_PATTERN.match(row))]
    # The leading group of a georeferenced coordinate is almost constant, unlike a row index.
    if matches and len(matches) == len(rows) and len({match[1] for match in matches}) <= 2:
        raise InputError(
            f"{rows[0].strip()!a:.60} is ambiguous, because its spaces may separate both thousands "
            "and columns: save the file without thousands separators or, if every space "
            "separates columns, name them with columns="
        )


def _select_by_structure(
    default: Dialect, sampled_lines: list[str], leading_lines: list[str]
) -> Dialect | None:
    """Return a dialect that fits the header, or that keeps cells with spaces intact."""
    for delimiter in DELIMITERS:
        if delimiter is None and default.delimiter in (None, "\t"):
            continue  # Splitting at all whitespace would lose the empty cells between tabs.
        if not any((delimiter or " ") in line for line in sampled_lines):
            continue
        variants = [Dialect(delimiter, mark) for mark in ".,"]
        candidate = detect_dialect(sampled_lines, variants, Dialect.count_numbers)
        rows = [candidate.split_line(line) for line in sampled_lines]
        if _matches_header(candidate, rows, leading_lines) or (
            default.delimiter is None and _separates_all_numbers(candidate, rows)
        ):
            return candidate
    return None


def _matches_header(dialect: Dialect, rows: list[list[str]], leading_lines: list[str]) -> bool:
    """Return whether a header's x, y and z columns hold numbers in most of `rows`."""
    for line in leading_lines[:_MAX_HEADER_LINES]:
        names = dialect.split_line(line)
        if axis_names := find_axis_names(names):
            indices = [names.index(name) for name in axis_names]
            is_point = [
                len(row) == len(names) and dialect.count_numbers(row[i] for i in indices) == 3
                for row in rows
            ]
            return 2 * sum(is_point) >= len(rows)
    return False


def _separates_all_numbers(dialect: Dialect, rows: list[list[str]]) -> bool:
    """Return whether typical `rows` have three numbers, and no cell that lists several."""
    if median_low(map(dialect.count_numbers, rows)) < 3:
        return False
    text_cells = (cell for cell in rows[-1] if dialect.parse_number(cell) is None)
    return not any(
        len(words := cell.split()) > 1 and dialect.count_numbers(words) == len(words)
        for cell in text_cells
    )


def _check_commas(dialect: Dialect, lines: list[str]) -> None:
    if dialect.decimal_mark != ".":
        return
    cells = [c for line in lines for c in dialect.split_line(line) if dialect.parse_number(c)]
    ambiguous = [cell for cell in cells if _AMBIGUOUS_COMMA_PATTERN.fullmatch(cell)]
    if ambiguous and not any("." in cell or cell.count(",") > 1 for cell in cells):
        raise InputError(
            f"{ambiguous[0]!a} is ambiguous, because its comma may be a decimal mark or a "
            "thousands separator: save the file with decimal points and no thousands separators"
        )
