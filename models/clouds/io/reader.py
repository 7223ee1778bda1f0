"""Format detection, and decoding of a file's bytes to a `PointCloud`."""

import re
from pathlib import Path, PurePath

from models.clouds.field_names import deduplicate_names, normalise_field_name
from models.clouds.io.registry import READERS, WRITERS, load_reader, load_writer
from models.clouds.options import INPUT_FORMATS, CloudLimits, SensorOptions
from models.clouds.point_cloud import PointCloud
from models.errors import InputError

TEXT_SUFFIXES = ("asc", "tsv", "xyzi", "xyzn", "xyzrgb")  # These are read as txt.
_SIGNATURES = {
    "ply": re.compile(rb"(\xef\xbb\xbf)?ply[\r\n]"),
    "las": re.compile(rb"LASF"),
    "e57": re.compile(rb"ASTM-E57"),
    "npy": re.compile(rb"\x93NUMPY"),
    "pcd": re.compile(rb"(\xef\xbb\xbf)?(#.*\n|\r?\n)*(# \.PCD|VERSION [0-9.]+\s+FIEL|FIELDS )"),
}
# Many of these formats contain uncompressed floats, which the raw reader would accept as points.
_UNSUPPORTED_SIGNATURES = {
    rb"\x1f\x8b\x08[\0\x08]|.{257}ustar": "a gzip or tar archive: extract it",
    rb"PK\x03\x04": "a zip archive, npz, torch file or workbook: extract it, or save npy or csv",
    rb"\x80[\x02-\x05].{0,200}numpy": "a Python pickle: save the array with numpy.save",
    rb"PAR1\x15|ARROW1": "a Parquet or Feather table: save it as npy or csv",
    rb"MATLAB [57]": "a MATLAB file: save the cloud with pcwrite",
    rb"CCB2.\0\0\0": "CloudCompare's native bin format: export it as PLY or LAS",
    rb"#ROSBAG|\x89MCAP|SQLite format": "a bag: label it with `echosweep segment BAG -o DIRECTORY`",
    rb"\x89HDF\r\n": "an HDF5 file: save a cloud as npy, or pass a capture to reconstruct",
    rb"\xd4\xc3\xb2\xa1|\n\r\r\n.\0": "a packet capture: decode it with the sensor's software",
    rb"version https://git-lfs": "a Git LFS pointer: fetch the file with `git lfs pull`",
}
# PTX starts with two counts and then a position, and PTS with one count.
_PTX_PATTERN = re.compile(rb"(\xef\xbb\xbf)?([ \t]*[0-9]+[ \t]*[\r\n]+){2}[ \t]*[-+.0-9]\S* ")
_PTS_PATTERN = re.compile(rb"(\xef\xbb\xbf)?[ \t]*[0-9]+[ \t]*[\r\n]+[ \t]*[-+.0-9]\S* ")
_CONTROL_BYTE_PATTERN = re.compile(rb"[\x00-\x08\x0e-\x19\x1b-\x1f]")
_TEXT_ROW_PATTERN = re.compile(rb"[0-9][\"']?[ \t,;|]+[\"']?[-+.]*[0-9]|(?i:x\W+y\W+z)")


def read_cloud(
    data: bytes,
    sensor: SensorOptions = SensorOptions(),
    *,
    format: str | None = None,
    filename: str | None = None,
    limits: CloudLimits = CloudLimits(),
) -> PointCloud:
    """Decode `data`. The fields of the result may be read-only views of `data`."""
    limits.check_bytes(len(data))
    format = _resolve_format(data, format or infer_format_from_name(filename))
    cloud = load_reader(format)(data, sensor, limits)
    if cloud.format == "txt":  # One reader handles csv, xyz and txt.
        cloud.format = format
    requested_names = deduplicate_names(column.partition(":")[0] for column in sensor.columns or ())
    expected_names = list(map(normalise_field_name, requested_names[:4]))
    if list(map(normalise_field_name, cloud.fields))[: len(expected_names)] != expected_names:
        cloud.warnings.append("columns= was not used, because the file names its fields")
    return cloud


def read_cloud_bytes(path: Path, limits: CloudLimits = CloudLimits()) -> bytes:
    """Return the contents of `path`, after checking its size against `limits`."""
    limits.check_bytes(path.stat().st_size)
    return path.read_bytes()


def infer_format_from_name(filename: str | None) -> str | None:
    """Return the input format that the suffix of `filename` indicates, if any."""
    suffix = PurePath(filename or "").suffix[1:].lower()
    return suffix if suffix in INPUT_FORMATS else "txt" if suffix in TEXT_SUFFIXES else None


def import_format_modules() -> None:
    """Import every format's library now, so that no request waits for an import."""
    import models.clouds.io.crs  # noqa: F401

    for format in READERS:
        load_reader(format)
    for format in WRITERS:
        load_writer(format)


def _resolve_format(data: bytes, requested_format: str | None) -> str:
    """Check `requested_format` against the signature of `data`, or detect the format if None."""
    for pattern, description in _UNSUPPORTED_SIGNATURES.items():
        if re.match(pattern, data, re.DOTALL):
            raise InputError(f"this is not a point cloud file but {description}")
    detected = next((name for name, magic in _SIGNATURES.items() if magic.match(data[:2048])), None)
    format = requested_format or detected or ("txt" if _is_text(data) else "bin")
    if detected and READERS[detected] != READERS[format]:
        raise InputError(
            f"this is a {detected} file, not {format}: rename it, or set format={detected}"
        )
    if format == "bin" and _is_text(data):
        raise InputError("this is text, not bin: rename it, or set format=txt")
    if format == "txt" and _PTX_PATTERN.match(data[:2048]):
        return "ptx"
    if format == "txt" and not requested_format and _PTS_PATTERN.match(data[:2048]):
        return "pts"
    return format


def _is_text(data: bytes) -> bool:
    prefix = data[:4096]
    if prefix.startswith((b"\xff\xfe", b"\xfe\xff")):  # The text reader reports UTF-16 by name.
        prefix = prefix.replace(b"\0", b"")
    if len(prefix) <= 4 or _CONTROL_BYTE_PATTERN.search(prefix):
        return False
    return bool(_TEXT_ROW_PATTERN.search(prefix))
