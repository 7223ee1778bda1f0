"""Detection of the column names and the first data row of a text cloud."""

import re
from dataclasses import dataclass, field, replace

from models.clouds.field_names import find_axis_names, normalise_field_name
from models.clouds.options import SensorOptions
from models.errors import InputError
from models.tabular.dialect import COMMENT_PATTERN, DELIMITERS, INTEGER_PATTERN, Dialect
from models.tabular.parser import Line

# A whitespace-separated line that contains one of these words is a header, not a title.
_COORDINATE_NAMES = {"x", "y", "z", "lat", "latitude", "lon", "longitude", "azimuth", "range"}


@dataclass(frozen=True)
class TextHeader:
    names: list[str]  # Empty if the file names no columns.
    data_lines: list[Line]  # The previewed lines that hold points.
    dialect: Dialect
    has_index_column: bool = False  # Whether a pandas index precedes unnamed columns.
    warnings: list[str] = field(default_factory=list)


def parse_text_header(lines: list[Line], dialect: Dialect, sensor: SensorOptions) -> TextHeader:
    """Split the first non-blank `lines` of a file into column names and data lines."""
    names: list[str] = []
    preamble: list[Line] = []  # The lines before the data, and after the names if there are any.
    data_lines: list[Line] = []
    for index, line in enumerate(lines):
        following = lines[index + 1 :]
        if line_names := _parse_column_names(line.text, dialect):
            names, preamble = line_names, []
            dialect = _set_numeric_columns(dialect, names, following)
        elif _is_point(line, dialect) and (names or not _is_title(line, following, dialect)):
            data_lines = [line for line in lines[index:] if not dialect.is_comment(line.text)]
            break
        else:
            preamble.append(line)
    if names:
        data_lines = [line for line in data_lines if dialect.split_line(line.text) != names]
        return TextHeader(_append_units(names, preamble, dialect), data_lines, dialect)
    if data_lines:
        return _parse_header_without_axes(preamble, data_lines, dialect, sensor)
    if not all(dialect.is_comment(line.text) for line in preamble):
        raise InputError(
            f"no row of numbers was found in the first {len(lines)} lines, which start with "
            f"{lines[0].text.strip()!a:.60}: a text cloud needs x, y and z on each line"
        )
    return TextHeader([], [], dialect)


def _parse_column_names(text: str, dialect: Dialect) -> list[str]:
    """Return the cells of `text` if they name x, y and z, with any delimiter."""
    text = re.sub(r'^(\s*"?)(//|#+|%) ?', r"\1", text)
    for delimiter in (dialect.delimiter, *DELIMITERS):
        # With a whitespace delimiter, "X (m)" must remain one cell.
        joined = re.sub(r" +(?=[(\[])", "", text) if delimiter is None else text
        cells = Dialect(delimiter).split_line(joined)
        if find_axis_names(cells):
            return cells[1:] if cells[0].endswith(":") else cells  # As in "# columns: x y z".
    return []


def _set_numeric_columns(dialect: Dialect, names: list[str], following: list[Line]) -> Dialect:
    """Mark the axes as numeric, and the first column too if it holds numbers.

    In a numeric first column, a leading "#" starts a comment instead of a row identifier.
    """
    indices = set(map(names.index, find_axis_names(names) or ()))
    if any(dialect.count_numbers(dialect.split_line(line.text)[:1]) for line in following[-10:]):
        indices.add(0)
    return replace(dialect, numeric_columns=tuple(sorted(indices)))


def _is_point(line: Line, dialect: Dialect) -> bool:
    """Return whether `line` is a point, including one whose x, y and z are empty cells."""
    if dialect.is_comment(line.text):
        return False
    cells = dialect.split_line(line.text)
    number_count, filled_count = dialect.count_numbers(cells), sum(map(bool, cells))
    if number_count >= 3 or (number_count == 2 and filled_count <= 4):
        return True
    # A spreadsheet pads the line that holds the point count with empty cells.
    is_point_count = (
        filled_count == 1
        and INTEGER_PATTERN.fullmatch(cells[0])
        and dialect.numeric_columns == (0, 1, 2)
    )
    return dialect.is_data_row(cells) and not is_point_count and set(cells) - {""} != {"-"}


def _is_title(line: Line, following: list[Line], dialect: Dialect) -> bool:
    """Return whether a line with numbers is a title, such as "Scanned 3 May 2024 at 10"."""
    cells = dialect.split_line(line.text)
    number_count = dialect.count_numbers(cells)
    if number_count == sum(map(bool, cells)) and number_count >= 2:
        return False
    if any(_parse_column_names(line.text, dialect) for line in following[:9]) or not number_count:
        return True
    data_lines = [line for line in following if not dialect.is_comment(line.text)]
    return bool(data_lines) and len(cells) != len(dialect.split_line(data_lines[-1].text))


def _append_units(names: list[str], preamble: list[Line], dialect: Dialect) -> list[str]:
    """Append the units from a row below the header to the axis `names`, as in "x (mm)"."""
    for line in preamble:
        if COMMENT_PATTERN.match(line.text) or re.fullmatch(r"\W*[0-9]*\W*", line.text):
            continue  # The line is a comment, a separator or the point count.
        units = [cell.strip("()[]") for cell in dialect.split_line(line.text)]
        if len(units) != len(names):
            raise InputError(f"line {line.number} is not a point: {line.text.strip()!a:.60}")
        axis_names = find_axis_names(names) or ()
        names = [
            f"{name} ({unit})" if unit and name in axis_names else name
            for name, unit in zip(names, units, strict=True)
        ]
    return names


def _parse_header_without_axes(
    preamble: list[Line], data_lines: list[Line], dialect: Dialect, sensor: SensorOptions
) -> TextHeader:
    """Handle a file in which no line names x, y and z."""
    cells = dialect.split_line(data_lines[0].text)
    # pandas labels an array's columns 0, 1, 2, and its index column with an empty cell.
    has_index = cells[0] == ""
    labels = cells[has_index:]
    if len(labels) >= 3 and labels == [str(index) for index in range(len(labels))]:
        if has_index:
            return TextHeader([], data_lines[1:], dialect, has_index_column=True)
        rows = (dialect.split_line(line.text)[:3] for line in data_lines[1:])
        if any(all(not cell or dialect.decimal_mark in cell for cell in row) for row in rows):
            warning = f"line {data_lines[0].number} was read as a pandas header, not as a point"
            return TextHeader([], data_lines[1:], dialect, warnings=[warning])
    if preamble and not COMMENT_PATTERN.match(preamble[-1].text):
        names = dialect.split_line(preamble[-1].text)
        if len(names) == len(cells) and sum(map(bool, names)) >= 3:
            if dialect.delimiter or _COORDINATE_NAMES & set(map(normalise_field_name, names)):
                return TextHeader(names, data_lines, dialect)
            if not sensor.columns:
                warning = f"line {preamble[-1].number} names no x, y and z, and was read as a title"
                return TextHeader([], data_lines, dialect, warnings=[warning])
    return TextHeader([], data_lines, dialect)
