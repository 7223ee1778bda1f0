"""Writing of a labelled cloud as CSV."""

import re
from dataclasses import replace
from itertools import groupby

import numpy as np
import orjson

from models.array_types import Array
from models.clouds.io.columns import flatten_fields
from models.clouds.labelled_cloud import LabelledCloud
from models.tabular.dialect import Dialect
from models.tabular.parser import TEXT_DTYPE

ROWS_PER_BLOCK = 2**13


def write_csv(result: LabelledCloud) -> bytes:
    cloud = result.cloud
    result.warn_if_crs_is_lost("csv")
    if callable(cloud.source):  # The text reader provides the columns to be written verbatim.
        result = replace(result, cloud=replace(cloud, fields=cloud.fields | cloud.source()))
    fields = flatten_fields(result.build_output_fields(result.build_colour_fields()))
    for name, values in fields.items():
        if name in ("rgb", "rgba") and values.dtype == "<f4":  # PCL's packed colours are often NaN.
            fields[name] = values.view("<u4")
    blocks = [b",".join(map(_escape_cell, fields))]
    groups = [list(group) for _, group in groupby(fields.values(), lambda values: values.dtype)]
    for start in range(0, len(result.labels), ROWS_PER_BLOCK):
        rows = slice(start, start + ROWS_PER_BLOCK)
        fragments = [_format_columns([values[rows] for values in group]) for group in groups]
        blocks.append(b"\n".join(map(b",".join, zip(*fragments, strict=True))))
    if any("\ufffd".encode() in block for block in blocks):
        result.warnings.append("bytes that were not valid UTF-8 were lost: save the input as UTF-8")
    return b"\n".join([*blocks, b""])


def _format_columns(columns: list[Array]) -> list[bytes]:
    """Format adjacent `columns` of one dtype as one comma-separated fragment for each row."""
    table = np.stack(columns, axis=1, dtype=columns[0].dtype.newbyteorder("="))
    if table.dtype == TEXT_DTYPE:
        return [b",".join(_escape_cell(str(value)) for value in row) for row in table]
    # orjson quickly produces the shortest digits that round-trip, but writes null if not finite.
    text = orjson.dumps(table, option=orjson.OPT_SERIALIZE_NUMPY)[2:-2]
    if non_finite_values := table[~np.isfinite(table)].tolist():
        text = text.replace(b"null", b"%a") % tuple(non_finite_values)
    return text.split(b"],[")


def _escape_cell(text: str) -> bytes:
    if text.lstrip().startswith(tuple("=+-@")) and Dialect().parse_number(text) is None:
        text = f"'{text}"  # A spreadsheet would otherwise evaluate the cell as a formula.
    if re.search(r'[",;\t\r\n]', text):
        text = '"' + text.replace('"', '""') + '"'
    return text.encode(errors="replace")
