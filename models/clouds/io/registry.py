"""The reader and the writer of each cloud format.

Entries are import paths, so that a format's library is imported only when that format is used.
"""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import cast

from models.clouds.labelled_cloud import LabelledCloud
from models.clouds.options import CloudLimits, SensorOptions
from models.clouds.point_cloud import PointCloud

type CloudReader = Callable[[bytes, SensorOptions, CloudLimits], PointCloud]
type CloudWriter = Callable[[LabelledCloud], bytes]

READERS = {
    "bin": "models.clouds.io.formats.raw:read_raw",
    "pcd": "models.clouds.io.formats.pcd:read_pcd",
    "ply": "models.clouds.io.formats.ply:read_ply",
    "las": "models.clouds.io.formats.las:read_las",
    "laz": "models.clouds.io.formats.las:read_las",
    "e57": "models.clouds.io.formats.e57:read_e57",
    "ptx": "models.clouds.io.formats.leica:read_ptx",
    "pts": "models.clouds.io.formats.leica:read_pts",
    "npy": "models.clouds.io.formats.npy:read_npy",
    "csv": "models.clouds.io.formats.text:read_text",
    "xyz": "models.clouds.io.formats.text:read_text",
    "txt": "models.clouds.io.formats.text:read_text",
}
WRITERS = {
    "pcd": "models.clouds.io.formats.pcd:write_pcd",
    "ply": "models.clouds.io.formats.ply:write_ply",
    "las": "models.clouds.io.formats.las_writer:write_las",
    "laz": "models.clouds.io.formats.las_writer:write_laz",
    "e57": "models.clouds.io.formats.e57_writer:write_e57",
    "csv": "models.clouds.io.formats.csv_writer:write_csv",
}


def load_reader(format: str) -> CloudReader:
    return cast(CloudReader, resolve_name(READERS[format]))


def load_writer(format: str) -> CloudWriter:
    return cast(CloudWriter, resolve_name(WRITERS[format]))
