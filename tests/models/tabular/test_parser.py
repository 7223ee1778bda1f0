import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from models.errors import InputError
from models.tabular.dialect import DELIMITERS, Dialect, detect_dialect
from models.tabular.numeric_table import NumericTable
from models.tabular.parser import parse_columns

CANDIDATES = [Dialect(delimiter, mark) for delimiter in DELIMITERS for mark in ".,"]


def parse_floats(text, dialect):
    dtypes = [np.dtype(float)] * 3
    columns = parse_columns(
        io.StringIO(text), dialect, dtypes, first_line_number=1, numeric_columns=range(3)
    )
    return np.column_stack(columns)


def open_table(text):
    return NumericTable(io.StringIO(text), "table.txt", lambda column_count: column_count == 3)


@given(
    integers=arrays("i8", (5, 3), elements=st.integers(-(10**6), 10**6)),
    syntax=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", "|."]),
    separator=st.sampled_from(["\n", "\n\n", "\n# comment\n"]),
)
def test_both_readers_recover_formatted_values(integers, syntax, separator):
    expected, (delimiter, decimal_mark) = integers / 100, syntax
    lines = [delimiter.join(f"{v:.2f}".replace(".", decimal_mark) for v in row) for row in expected]
    text = separator.join(lines)
    dialect = detect_dialect(lines, CANDIDATES, Dialect.count_numbers, min_columns=3)
    np.testing.assert_array_equal(parse_floats(text, dialect), expected)
    np.testing.assert_array_equal(open_table(text).read_numbers(9), expected)


@pytest.mark.parametrize(
    ("last_line", "message"),
    [
        ("7,8", "line 3 has 2 values where 3 were expected"),
        ("7,x,9", "line 3, column 2: 'x' is not a number"),
    ],
)
def test_both_readers_report_error_position(last_line, message):
    text = f"1,2,3\n4,5,6\n{last_line}\n"
    with pytest.raises(InputError, match=message):
        parse_floats(text, Dialect(","))
    with pytest.raises(InputError, match=f"table.txt, {message}"):
        open_table(text).read_numbers(9)


def test_counts_are_read_in_blocks_without_overflow():
    table = open_table("a b c\n1 2 3\n4 70000 6\n7 1,500 9\n")
    assert table.header == ["a", "b", "c"]
    assert table.read_counts(2).tolist() == [[1, 2, 3], [4, 70_000, 6]]
    assert table.read_counts(2).tolist() == [[7, 1500, 9]]
    assert table.read_counts(2).shape == (0, 3)
