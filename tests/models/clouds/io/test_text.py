import csv
import io
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models.clouds.io.reader import read_cloud
from models.clouds.io.writer import encode_labelled_cloud
from models.errors import InputError
from tests.models.clouds.samples import (
    assert_sweep_matches,
    assign_labels,
    encode_text,
    make_street_points,
    preprocess_bytes,
)

POINTS = make_street_points()[::9]
BODY = encode_text(POINTS).decode()
REFERENCE_TEXT = "x,y,z,intensity\n" + BODY


def use_decimal_commas(table, delimiter=";"):
    return table.replace(",", delimiter).replace(".", ",")


VARIANTS = {
    "no header": BODY,
    "semicolons": REFERENCE_TEXT.replace(",", ";"),
    "decimal commas": use_decimal_commas(REFERENCE_TEXT),
    "decimal commas, no header": use_decimal_commas(BODY),
    "decimal commas and tabs": use_decimal_commas(REFERENCE_TEXT, "\t"),
    "decimal commas and spaces": use_decimal_commas(BODY, " "),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', REFERENCE_TEXT),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', REFERENCE_TEXT),
    "BOM and CRLF": "\ufeff" + REFERENCE_TEXT.replace("\n", "\r\n"),
    "BOM, no header": "\ufeff" + BODY,
    "CR": REFERENCE_TEXT.replace("\n", "\r"),
    "CR CR LF": REFERENCE_TEXT.replace("\n", "\r\r\n"),
    "Ctrl-Z": REFERENCE_TEXT + "\x1a",
    "no last newline": REFERENCE_TEXT.rstrip(),
    "title": "Main Street survey,,,\nExported 3 May 2024,,,\n,,,\n" + REFERENCE_TEXT,
    "title, no header": "Scan 12 of 40\n" + BODY,
    "title of numbers": "Scan 12 on 2024 05 03\n" + REFERENCE_TEXT.replace(",", " "),
    "three-word title": "My street scan here\n" + BODY.replace(",", " "),
    "Excel's sep line": "sep=;\n" + use_decimal_commas(REFERENCE_TEXT),
    "CloudCompare": f"//X,Y,Z,Intensity\n{len(POINTS)}\n" + BODY,
    "CloudCompare with spaces": "//X Y Z Scalar_intensity\n" + BODY.replace(",", " "),
    "CloudCompare, saved again": f"//X,Y,Z,Intensity\n{len(POINTS)},,,\n" + BODY,
    "title in a far column": ",,,Survey\n,,,2024\n-,-,-,-\n" + REFERENCE_TEXT,
    "numbers as names": "x,y,z,intensity,0,1,2\n" + BODY.replace("\n", ",4,5,6\n"),
    "text column named signal": "x,y,z,intensity,signal\n" + BODY.replace("\n", ",weak\n"),
    "names with a hash": "id,x,y,z,intensity\n" + re.sub(r"(?m)^(?=.)", "#12,", BODY),
    "points commented out": REFERENCE_TEXT.replace("\n", "\n#1.5,2.5,3.5,0.5\n", 3),
    "numbered points commented out": "id,x,y,z,intensity\n"
    + re.sub(r"(?m)^(?=.)", "7,", BODY).replace("\n", "\n#8,1.5,2.5,3.5,0.5\n", 3),
    "PTS count": f"{len(POINTS)}\n" + BODY.replace(",", " "),
    "savetxt header": "# x, y, z, intensity\n" + BODY.replace(",", " "),
    "comments": "# made 1 2 3\n" + REFERENCE_TEXT.replace("\n", "\n# next\n", 3),
    "empty rows": REFERENCE_TEXT.replace("\n", "\n\n,,,\n  \n", 5) + ",,,\n\n",
    "padded": REFERENCE_TEXT.replace(",", " ,  "),
    "aligned": "  " + BODY.replace(",", " \t  ").replace("\n", " \n  "),
    "trailing delimiter": REFERENCE_TEXT.replace("\n", ",\n"),
    "trailing delimiter, no header": BODY.replace("\n", ",\n"),
    "spaces, saved again by a spreadsheet": BODY.replace(",", " ").replace("\n", ";;\n"),
    "double spacing": REFERENCE_TEXT.replace("\n", "\n,,,\n"),
    "Ouster": "# X1 (m), Y1 (m), Z1 (m), SIGNAL (photons)\n" + BODY,
    "blank first column": re.sub(r"(?m)^(?=.)", ",", BODY),
    "typographic minus": REFERENCE_TEXT.replace("-", "−"),
    "units in names": "X (m),Y (m),Z (m),Intensity\n" + BODY,
    "row of units": "X,Y,Z,Intensity\nm,m,m,\n" + BODY,
    "pandas": "0,1,2,3\n" + BODY,
    "pandas with index": ",0,1,2,3\n" + re.sub(r"(?m)^(?=.)", "7,", BODY),
    "other order": "INTENSITY,Z,Y,X\n" + encode_text(POINTS[:, ::-1]).decode(),
    "text column": "note,x,y,z,intensity\n" + re.sub(r"(?m)^(?=.)", '"kerb, left",', BODY),
    "repeated header": REFERENCE_TEXT.replace(
        BODY.splitlines()[5], "x,y,z,intensity\n" + BODY.splitlines()[5]
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_text_variant_matches_reference(variant):
    assert_sweep_matches(preprocess_bytes(VARIANTS[variant].encode()), POINTS)


def test_cp1252_title_does_not_affect_points():
    assert_sweep_matches(preprocess_bytes(("Straße\n" + REFERENCE_TEXT).encode("cp1252")), POINTS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,234;2,345;3,456\n", "'1,234' is ambiguous"),
        (BODY.replace(".", ","), "line 1 .* both decimals and columns"),
        (REFERENCE_TEXT.replace(".", ","), "line 2 .* both decimals and columns"),
        ("1,5;2,5;3,5\n1,5;2.25;3,5\n", "line 2, column 2: '2.25' is not a number"),
        ("x,y,z\n1,2,3\n4,5\n", "line 3 has 2 values.*truncated"),
        ("x,y,z\n1,2,3\n4,oops,6\n7,8", "line 4 has 2 values.*truncated"),
        ("x,y,z\n1,2,3\n4,5 May,6\n", "line 3, column 2"),
        ("1.5,oops,3.5\n1.5,2.5,3.5\n", "line 1, column 2"),
        ("x,y,z\n1.5,2,3,4\n", "header names 3 columns"),
        ("lat,lon,alt\n48.1,11.5,520.1\n", "needs fields named x, y and z.*'lat'"),
        ("1.5,2.5\n3.5,4.5\n", "this has 2"),
        ("Dear reader\n", "no row of numbers"),
        ("1 " * 50_000, "too long"),
    ],
    ids=lambda value: value[:20],
)
def test_ambiguous_or_invalid_text_is_rejected(content, message):
    with pytest.raises(InputError, match=message):
        preprocess_bytes(content.encode(), "scan.csv")


def test_decimal_commas_are_detected_after_filler_rows():
    sweep = preprocess_bytes(("0;0;0;0\n" * 500 + use_decimal_commas(BODY)).encode())
    assert_sweep_matches(sweep, POINTS)


def test_space_delimiter_with_three_digit_decimal_comma_values():
    sweep = preprocess_bytes(b"123,45 234,567 345,678\n123,456 234,567 345,678\n", "a.txt")
    assert sweep.xyz[1].tolist() == [123.456, 234.567, 345.678]


def test_empty_pandas_rows_are_reported():
    lines = BODY.splitlines(keepends=True)
    with pytest.raises(InputError, match="na_rep='nan'"):
        preprocess_bytes(
            "".join(",,,\n" if n % 3 else line for n, line in enumerate(lines)).encode()
        )
    assert (
        "2 empty rows"
        in preprocess_bytes(REFERENCE_TEXT.replace("\n", "\n,,,\n", 2).encode()).warnings[0]
    )


def test_index_column_before_x_produces_warning():
    rows = np.column_stack([np.arange(len(POINTS)), POINTS[:, :2], POINTS[:, 2] + 100])
    assert "columns=index,x,y,z" in preprocess_bytes(encode_text(rows)).warnings[0]


@pytest.mark.parametrize(
    ("header", "metres_per_unit"),
    [
        ("# Units: US survey feet\nx,y,z", 1200 / 3937),
        ("Units;mm;\nx,y,z", 0.001),
        ("Unit: method 3\nx,y,z", 1),
        ("X (in),Y (inches),Z [in]", 0.0254),
        ("x_km,y_km,z_km", 1000),
        ("X,Y,Height (m)", 1),
    ],
)
def test_declared_units_are_applied(header, metres_per_unit):
    np.testing.assert_allclose(preprocess_bytes(f"{header}\n1,1,1\n".encode()).xyz, metres_per_unit)


def test_unit_on_one_axis_requires_units_option():
    data = b"Easting,Northing,Elevation (ft)\n1,1,1\n"
    with pytest.raises(InputError, match="set units=ft"):
        preprocess_bytes(data)
    np.testing.assert_allclose(preprocess_bytes(data, units="ft").xyz, 0.3048)


def test_utf16_is_rejected_with_hint():
    with pytest.raises(InputError, match="UTF-16: save it as UTF-8"):
        read_cloud(REFERENCE_TEXT.encode("utf-16"))


@pytest.mark.parametrize("line", ["5,412,345.5;1,000.25;3", "5.412.345,5;1.000,25;3"])
def test_thousands_separators_are_parsed(line):
    assert preprocess_bytes(line.encode(), "a.csv").xyz.tolist() == [[5412345.5, 1000.25, 3]]


def test_empty_and_error_cells_preserve_rows():
    sweep = preprocess_bytes(b"x,y,z\n1,2,3\n#N/A,2,3\n1,,3\n-nan(ind),NaN,inf\n4,5,6\n")
    assert sweep.valid_mask.tolist() == [True, False, False, False, True]


def test_column_dtype_is_promoted_by_later_rows():
    data = b"x,y,z,tag,n\n" + b"1,2,3,4,5\n" * 30_000 + b"1.5,2,3,car,5.5\n"
    last = [values[-1] for values in read_cloud(data).fields.values()]
    assert last == [1.5, 2, 3, "car", 5.5]


def test_colours_after_z_are_not_intensity():
    grey = np.rint(POINTS[:, 3:] * 200) + np.array([0, 5, 9])
    sweep = preprocess_bytes(encode_text(np.hstack([POINTS[:, :3], grey]), " "))
    assert sweep.intensity is None and "appear to be colours" in sweep.warnings[0]


@pytest.mark.parametrize("content", [b"", b"\r\n", b"x,y,z\n"])
def test_file_without_rows_is_empty_cloud(content):
    assert len(preprocess_bytes(content, "empty.csv").valid_mask) == 0


def test_csv_output_preserves_text_and_escapes_formulas():
    data = b'x,y,z,t,=note\n1,2,3,1700000000123456789,"=1+1"\n4,5,6,7,"a, ""b"""\n'
    lines = encode_labelled_cloud(assign_labels(read_cloud(data)), "csv").decode().splitlines()
    assert lines[0].startswith("x,y,z,t,'=note,label,confidence,red")
    assert lines[1].startswith("1.0,2.0,3.0,1700000000123456789,'=1+1,10,")
    assert lines[2].startswith('4.0,5.0,6.0,7,"a, ""b""",11,')


@pytest.mark.parametrize("empty_row_count", [1, 500])
@pytest.mark.parametrize("header", ["x,y,z,intensity,t", "0,1,2,3,4", None])
@pytest.mark.parametrize("index", [False, True])
def test_leading_no_return_rows_are_preserved(empty_row_count, header, index):
    lines = [",,,0.0,"] * empty_row_count + [f"{line},0.5" for line in BODY.splitlines()]
    if index and header:
        lines, header = [f"{n},{line}" for n, line in enumerate(lines)], f",{header}"
    data = "\n".join([header] * bool(header) + lines).encode()
    sweep = preprocess_bytes(data, "scan.csv")
    assert sweep.valid_mask.tolist() == [False] * empty_row_count + [True] * len(POINTS)
    assert_sweep_matches(sweep, POINTS)
    assert all(values.dtype != object for values in read_cloud(data, format="csv").fields.values())


@pytest.mark.parametrize("error", ["#REF!", "#NAME?", "#NV", "#WERT!", "#N/D", "#¡VALOR!"])
def test_spreadsheet_error_is_not_comment(error):
    sweep = preprocess_bytes(
        f"x,y,z\n{error},2,3\n1,2,3\n{error},{error},{error}\n#NOTE! 4\n".encode()
    )
    assert sweep.valid_mask.tolist() == [False, True, False]


def test_columns_option_names_pandas_numbered_columns():
    body = encode_text(POINTS[:, [3, 0, 1, 2]]).decode()
    for data in ("0,1,2,3\n" + body, ",0,1,2,3\n" + re.sub(r"(?m)^(?=.)", "7,", body)):
        assert_sweep_matches(preprocess_bytes(data.encode(), columns="intensity,x,y,z"), POINTS)
    assert len(preprocess_bytes(b"0,1,2\n0.5,1,2\n").valid_mask) == 2


@pytest.mark.parametrize("transform_text", [str, use_decimal_commas])
def test_csv_output_preserves_every_digit(transform_text):
    rows = ["007,1700000000.123456789,18446744073709551615", "010,1700000001.000000001,"]
    cloud = read_cloud(
        transform_text("x,y,z,id,t,n\n" + "".join(f"1.5,2.5,3.5,{r}\n" for r in rows)).encode()
    )
    assert cloud.fields["id"].tolist() == [7, 10]
    lines = encode_labelled_cloud(assign_labels(cloud), "csv").decode().splitlines()
    assert [",".join(line.split(",")[3:6]) for line in lines[1:]] == rows


def test_invalid_utf8_produces_warning():
    result = assign_labels(read_cloud("x,y,z,note\n1,2,3,café\n".encode("cp1252")))
    encode_labelled_cloud(result, "csv")
    assert "UTF-8" in result.warnings[0]


NOTES = ["ok", "tree 0", "1 2 3 4 5", "a,b;c|d", "1,2,3,4,5,6", 'a "b"', "two\nlines", "a\n\nb"]


@settings(max_examples=150)
@given(
    delimiter=st.sampled_from(",;\t| "),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    decimal_mark=st.sampled_from(".,"),
    group_separator=st.sampled_from(["", " ", "\u00a0", "\u202f", "'"]),
    notes=st.lists(st.sampled_from(NOTES), min_size=1, max_size=8),
    is_note_first=st.booleans(),
)
def test_any_csv_dialect_round_trips(
    delimiter, quoting, line_ending, decimal_mark, group_separator, notes, is_note_first
):
    xyz = (POINTS[: len(notes), :3] + np.array([512_062.25, 5_400_123.5, 100])).round(2)
    symbols = str.maketrans({",": group_separator, ".": decimal_mark})
    rows = [["X", "Y", "Z", "Point name"]]
    for point, note in zip(xyz, notes, strict=True):
        rows.append([*(f"{value:,.2f}".translate(symbols) for value in point), note])
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=delimiter, quoting=quoting, lineterminator=line_ending)
    writer.writerows([row[-1:] + row[:-1] if is_note_first else row for row in rows])
    fields = read_cloud(stream.getvalue().encode(), format="csv").fields
    np.testing.assert_array_equal(np.column_stack([fields[axis] for axis in "XYZ"]), xyz)
    assert fields["Point name"].tolist() == notes


@pytest.mark.parametrize("delimiter", [";", "\t", "|"])
def test_space_grouped_numbers_without_header(delimiter):
    data = delimiter.join(["512 062,094", "5 400 123,456", "10,5", "tree 0"]).encode()
    assert preprocess_bytes(data).xyz.tolist() == [[512_062.094, 5_400_123.456, 10.5]]


def test_spaces_between_both_thousands_and_columns_are_ambiguous():
    with pytest.raises(InputError, match="both thousands and columns"):
        read_cloud(b"512 062,094 5 400 123,456 10,5\n512 063,5 5 400 124,25 11,5\n")


def test_line_numbers_count_quoted_line_breaks():
    with pytest.raises(InputError, match="line 5, column 2"):
        read_cloud(b'x,y,z,note\r\n1,2,3,"a\nb\nc"\r\n4,oops,6,d\r\n')


def test_stray_quotes_do_not_merge_rows():
    data = b'x,y,z,note\n1,2,3,"open\n4,5,6,b\n7,8,9,5"\n'
    assert read_cloud(data).fields["x"].tolist() == [1, 4, 7]


def test_padded_delimiters_are_not_read_as_columns():
    fields = read_cloud(VARIANTS["padded"].encode()).fields
    assert list(fields) == ["x", "y", "z", "intensity"]
