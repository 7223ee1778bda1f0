"""PLY files. The vertices form the cloud, and PLY output preserves the other elements.

plyfile parses the header. Fixed-size vertices are then viewed in place, because plyfile decodes an
in-memory file one vertex at a time.
"""

import html
import io
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import plyfile

from models.clouds.io.ascii_body import parse_ascii_body
from models.clouds.io.columns import flatten_fields, prepare_binary_fields, split_wide_integers
from models.clouds.io.size_checks import check_declared_size, check_trailing_bytes
from models.clouds.labelled_cloud import LabelledCloud
from models.clouds.options import MAX_FIELDS, CloudLimits, SensorOptions
from models.clouds.point_cloud import Fields, PointCloud, build_fields, pack_records, unpack_records
from models.clouds.units import find_units_in_comments
from models.errors import InputError

_END_HEADER = b"\nend_header\n"
_END_HEADER_PATTERN = re.compile(rb"(?m)^end_header[ \t]*(\r?\n|\Z)")
_ELEMENT_PATTERN = re.compile(r"(?m)^(element\s+\S+\s+)([0-9]{1,30})$")
_VERTEX_ELEMENT_PATTERN = re.compile(r"(?im)^(element\s+vertex\s+)[0-9]+$")
_COMMENT_LINE_PATTERN = re.compile(r"(?m)^(comment|obj_info)\b.*\n")
_GENERATED_COMMENT_PATTERN = re.compile(r"class \d+ \d+ \d+ \d+ |warning ")
# CloudCompare's command line loads only the properties whose names start with "scalar_".
_SCALAR_ALIASES = {"scalar_label": "label", "scalar_confidence": "confidence"}
_ESCAPE_PATTERN = re.compile(r"&#([0-9]{3,6});")


@dataclass(frozen=True)
class _Header:
    text: str
    schema: Any  # A `plyfile.PlyData` with the declared elements, but no rows.
    row_counts: list[int]  # The declared number of rows of each element.
    vertex_index: int
    scalar_names: list[str]  # The vertex properties that are not lists.
    body_offset: int

    @property
    def vertex(self) -> Any:
        return self.schema.elements[self.vertex_index]

    @property
    def has_vertex_lists(self) -> bool:
        return len(self.scalar_names) < len(self.vertex.properties)

    @property
    def starts_with_vertex_table(self) -> bool:
        """Whether the body starts with vertex rows of a fixed length."""
        return not any(self.row_counts[: self.vertex_index]) and not self.has_vertex_lists


@dataclass(frozen=True)
class _Source:
    schema: Any
    # The header text and body of a PLY file with the other elements. Only the writer parses them.
    other_elements: tuple[str, memoryview] | None
    limits: CloudLimits


def read_ply(data: bytes, sensor: SensorOptions, limits: CloudLimits) -> PointCloud:
    header = _parse_header(data)
    fields, remainder_offset, warnings = _decode_vertices(data, header, limits)
    fields = build_fields([(_unescape_name(name), values) for name, values in fields.items()])
    for alias, name in _SCALAR_ALIASES.items():  # An earlier result repeats these two fields.
        if alias in fields and name in fields and np.array_equal(fields[alias], fields[name]):
            del fields[alias]
    other_elements = None
    if sum(header.row_counts) > header.row_counts[header.vertex_index]:
        text = header.text
        if header.starts_with_vertex_table:
            text = _VERTEX_ELEMENT_PATTERN.sub(r"\g<1>0", text, count=1)
        other_elements = text, memoryview(data)[remainder_offset:]
    elements = zip(header.schema, header.row_counts, strict=True)
    if any(row_count for element, row_count in elements if element.name.lower() == "face"):
        warnings.append("this is a mesh: its vertices get labels, and only ply output keeps faces")
    if header.has_vertex_lists:
        warnings.append("the list properties of the vertices were omitted")
    units = find_units_in_comments([*header.schema.comments, *header.schema.obj_info])
    source = _Source(header.schema, other_elements, limits)
    return PointCloud("ply", fields, units, source=source, warnings=warnings)


def write_ply(result: LabelledCloud) -> bytes:
    cloud = result.cloud
    result.warn_if_crs_is_lost("ply")
    fields = result.build_output_fields(result.build_colour_fields())
    fields |= {alias: fields[name].astype(np.float32) for alias, name in _SCALAR_ALIASES.items()}
    fields = prepare_binary_fields(fields, cloud.get_axis_names(), result.warnings, ascii_only=True)
    fields |= {axis: fields[axis].astype(float) for axis in "xyz" if fields[axis].dtype.kind != "f"}
    columns = [
        column
        for name, values in flatten_fields(fields).items()
        for column in split_wide_integers(name, values).items()
    ]
    source: _Source | None = cloud.source if cloud.format == "ply" else None
    stream = io.BytesIO()
    plyfile.PlyData(
        [plyfile.PlyElement.describe(pack_records(build_fields(columns)), "vertex")],
        byte_order="<",
        comments=_build_comments(result, source.schema.comments if source else []),
        obj_info=source.schema.obj_info if source else [],
    ).write(stream)
    if not source or not source.other_elements:
        return stream.getvalue()
    declarations, body = _encode_other_elements(*source.other_elements, source.limits)
    return stream.getvalue().replace(_END_HEADER, declarations + _END_HEADER, 1) + body


def _parse_header(data: bytes) -> _Header:
    end = _END_HEADER_PATTERN.search(data[: 2**17])
    if end is None:
        raise InputError(
            "the PLY header has no end_header line that ends in LF or CRLF: the file is truncated, "
            "has other line endings, or is not PLY"
        )
    # plyfile accepts only ASCII, but CloudCompare writes property names in UTF-8.
    unicode_text = data[: end.end()].decode("utf-8-sig", "replace")
    lines = unicode_text.encode("ascii", "xmlcharrefreplace").splitlines()
    text = "".join(line.decode().strip() + "\n" for line in lines if line.strip())
    schema = _parse_with_plyfile(_ELEMENT_PATTERN.sub(r"\g<1>0", text).encode(), text)
    element_names = [element.name.lower() for element in schema.elements]
    if "vertex" not in element_names:
        raise InputError("the PLY file has no vertex element, so it contains no points")
    vertex_index = element_names.index("vertex")
    properties = schema.elements[vertex_index].properties
    scalar_names = [p.name for p in properties if not isinstance(p, plyfile.PlyListProperty)]
    if not 0 < len(scalar_names) <= MAX_FIELDS:
        raise InputError(
            f"a PLY vertex needs 3 to {MAX_FIELDS:,} scalar properties, not {len(scalar_names):,}"
        )
    return _Header(text, schema, _parse_row_counts(text), vertex_index, scalar_names, end.end())


def _unescape_name(name: str) -> str:
    """Restore the non-ASCII characters that `_parse_header` escaped."""
    return _ESCAPE_PATTERN.sub(lambda match: html.unescape(match[0]), name)


def _parse_row_counts(header_text: str) -> list[int]:
    return [int(match[2]) for match in _ELEMENT_PATTERN.finditer(header_text)]


def _decode_vertices(
    data: bytes, header: _Header, limits: CloudLimits
) -> tuple[Fields, int, list[str]]:
    """Return the vertex fields, the offset of the bytes with the other elements, and warnings."""
    offset, names = header.body_offset, header.scalar_names
    vertex_count = header.row_counts[header.vertex_index]
    vertex_dtype = header.vertex.dtype(header.schema.byte_order)
    has_later_rows = any(header.row_counts[header.vertex_index + 1 :])
    elements = list(zip(header.schema, header.row_counts, strict=True))
    if header.starts_with_vertex_table and not header.schema.text:
        min_size = sum(count * _compute_min_row_size(element) for element, count in elements)
        check_declared_size(vertex_count, min_size, len(data) - offset)
        limits.check_points(vertex_count)
        records = np.frombuffer(data, vertex_dtype, vertex_count, offset)
        end, warnings = offset + records.nbytes, []
        if not has_later_rows:
            warnings = check_trailing_bytes(vertex_count, vertex_dtype.itemsize, data[end:])
        return unpack_records(records), end, warnings
    min_size = sum(count * max(len(element.properties), 1) for element, count in elements)
    check_declared_size(vertex_count, min_size, len(data) - offset)
    if header.starts_with_vertex_table:
        limits.check_points(vertex_count)
        prefix = _truncate_after_lines(data, offset, vertex_count) if has_later_rows else data
        dtypes = [vertex_dtype[name] for name in names]
        columns = parse_ascii_body(prefix, offset, dtypes, names, vertex_count)
        return dict(zip(names, columns, strict=True)), len(prefix), []
    limits.check_points(sum(header.row_counts))
    document = _parse_with_plyfile(header.text.encode() + data[offset:], header.text)
    records = document.elements[header.vertex_index].data
    return {name: records[name] for name in names}, offset, []


def _compute_min_row_size(element: Any) -> int:
    """Return the minimum bytes per row. A list may be empty, but a face has three vertices."""
    row_size = 0
    for ply_property in element.properties:
        size = np.dtype(ply_property.val_dtype).itemsize
        if isinstance(ply_property, plyfile.PlyListProperty):
            is_face_indices = element.name == "face" and ply_property.name.startswith("vertex_ind")
            size = np.dtype(ply_property.len_dtype).itemsize + (3 * size if is_face_indices else 0)
        row_size += size
    return row_size


def _parse_with_plyfile(data: bytes, header_text: str) -> Any:
    if len(re.findall(r"(?m)^element\b", header_text)) != len(_parse_row_counts(header_text)):
        raise InputError("the PLY header has an element without a name and a count")
    try:
        return plyfile.PlyData.read(io.BytesIO(data), mmap=False)
    except (plyfile.PlyParseError, ValueError, OverflowError, MemoryError, KeyError) as error:
        raise InputError(f"the PLY file is corrupt or truncated: {error!s:.200}") from error


def _truncate_after_lines(data: bytes, offset: int, line_count: int) -> bytes:
    """Return `data` up to the end of the first `line_count` non-blank lines after `offset`."""
    stream = io.BytesIO(data)
    stream.seek(offset)
    while line_count and (line := stream.readline()):
        line_count -= not line.isspace()
    return data[: stream.tell()]


def _build_comments(result: LabelledCloud, source_comments: list[str]) -> list[str]:
    """Return the input's comments, followed by the units, the class legend and the warnings."""
    comments = [
        comment
        for comment in source_comments
        if not (_GENERATED_COMMENT_PATTERN.match(comment) or find_units_in_comments([comment]))
    ]
    comments += result.format_unit_comments()
    for category in result.scheme.categories:
        red, green, blue = category.colour
        comments.append(f"class {category.raw_ids[0]} {red} {green} {blue} {category.name}")
    comments += [f"warning {warning}" for warning in result.warnings]
    # Some readers end the header at any occurrence of "end_header", even inside a comment.
    return [re.sub(r"[^ -~]|(?<=end)_(?=header)", "?", comment) for comment in comments]


def _encode_other_elements(
    header_text: str, body: memoryview, limits: CloudLimits
) -> tuple[bytes, bytes]:
    """Return the header lines and little-endian body of every element except the vertices.

    The vertex order is unchanged, so face indices remain valid.
    """
    uncommented = _COMMENT_LINE_PATTERN.sub("", header_text)
    declarations = "".join(
        f"\n{declaration.strip()}"
        for declaration in re.split(r"(?m)^(?=element\s|end_header$)", uncommented)[1:-1]
        if not _VERTEX_ELEMENT_PATTERN.match(declaration)
    ).encode()
    vertex_line = _VERTEX_ELEMENT_PATTERN.search(header_text)
    has_no_vertices = vertex_line is not None and vertex_line[0].split()[2] == "0"
    if has_no_vertices and re.search(r"(?m)^format\s+binary_little", header_text):
        return declarations, bytes(body)
    row_count = sum(_parse_row_counts(header_text))
    check_declared_size(row_count, row_count, len(body))
    limits.check_points(row_count)  # plyfile decodes one row at a time.
    document = _parse_with_plyfile(header_text.encode() + body, header_text)
    elements = [element for element in document if element.name.lower() != "vertex"]
    stream = io.BytesIO()
    plyfile.PlyData(elements, byte_order="<").write(stream)
    return declarations, stream.getvalue().partition(_END_HEADER)[2]
