"""Support for line breaks inside quoted cells (RFC 4180) in a line-based parser."""

import re

import numpy as np

from models.array_types import Array

# Regular expressions and `str.strip` treat this as whitespace, but text streams do not split at it.
LINE_BREAK_PLACEHOLDER = "\u2028"
_QUOTED_CELL_PATTERN = re.compile(
    rb'(?<![^,;|\t \r\n\xbf])"(?:[^"]|""){0,65536}+"(?![^,;|\t \r\n])'  # \xbf ends a UTF-8 BOM.
)
_LINE_BREAK_PATTERN = re.compile(rb"\r\n|\r|\n")
_DATA_ROW_PATTERN = re.compile(rb"[\r\n]\s*(?:[-+]?[0-9][0-9.]*[,;|\t ]+){3}")


def join_multiline_cells(data: bytes) -> bytes:
    """Replace each line break in a quoted cell with `LINE_BREAK_PLACEHOLDER`.

    The same number of empty lines follows the row, which preserves later line numbers. If no cell
    can contain a line break, the result is `data` itself.
    """
    if not _has_unbalanced_line(data):
        return data
    chunks, position, pending_count = [], 0, 0
    for cell in _QUOTED_CELL_PATTERN.finditer(data):
        joined, break_count = _LINE_BREAK_PATTERN.subn(LINE_BREAK_PLACEHOLDER.encode(), cell[0])
        # Rows of numbers between two quotes indicate stray quotes, and must remain rows.
        if not break_count or _DATA_ROW_PATTERN.search(cell[0]):
            continue
        gap, pending_count = _insert_empty_lines(data[position : cell.start()], pending_count)
        chunks += [gap, joined]
        position, pending_count = cell.end(), pending_count + break_count
    return b"".join([*chunks, _insert_empty_lines(data[position:], pending_count)[0]])


def restore_line_breaks(cells: Array) -> Array:
    """Return the text column `cells` with a line feed in place of each placeholder."""
    return np.array([cell.replace(LINE_BREAK_PLACEHOLDER, "\n") for cell in cells], object)


def _has_unbalanced_line(data: bytes) -> bool:
    """Return whether some line contains an odd number of quotes."""
    if b'"' not in data:
        return False
    other_bytes = bytes(set(range(256)) - set(b'"\r\n'))
    return b'"' in data.translate(None, other_bytes).replace(b'""', b"")


def _insert_empty_lines(text: bytes, count: int) -> tuple[bytes, int]:
    """Insert `count` empty lines at the first line break, and return how many remain to insert."""
    text, match_count = _LINE_BREAK_PATTERN.subn(lambda match: match[0] * (count + 1), text, 1)
    return text, 0 if match_count else count
