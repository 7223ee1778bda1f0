"""Files that are truncated, corrupt or too large are rejected without large allocations."""

import contextlib
import re
import struct
import tracemalloc
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models.clouds.io.reader import import_format_modules, read_cloud
from models.clouds.options import CloudLimits
from models.errors import InputError, LimitError
from tests.models.clouds.samples import ENCODERS, make_street_points, preprocess_bytes

POINTS = make_street_points()[::11][:321]
ENCODED = {suffix: encode(POINTS) for suffix, encode in ENCODERS.items()}
FORMATS_WITH_COUNT = [suffix for suffix in ENCODED if suffix not in ("bin", "csv", "xyz", "txt")]


def set_declared_count(suffix, count):
    data = ENCODED[suffix]
    if suffix in ("las", "laz"):
        return data[:247] + struct.pack("<Q", count) + data[255:]
    if suffix == "npy":
        return data.replace(b"(321, 4), }" + b" " * 8, f"({count}, 4), }}".ljust(19).encode())
    return re.sub(rb"(WIDTH|POINTS|vertex) 321", rb"\1 %d" % count, data)


@pytest.mark.parametrize("suffix", FORMATS_WITH_COUNT)
@given(fraction=st.floats(0.001, 0.99))
def test_truncated_file_is_rejected(suffix, fraction):
    with pytest.raises(InputError):
        read_cloud(ENCODED[suffix][: int(fraction * len(ENCODED[suffix]))], filename=f"a.{suffix}")


@pytest.mark.parametrize("suffix", FORMATS_WITH_COUNT)
@pytest.mark.parametrize("count", [4_000_000, 4_000_000_000])
def test_false_point_count_allocates_little_memory(suffix, count):
    data = set_declared_count(suffix, count)
    import_format_modules()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"declares {count:,} points"):
            read_cloud(data)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("suffix", "count"),
    [*product(("pcd", "ascii.pcd", "ply", "ascii.ply", "las"), (0, 300)), ("laz", 0)],
)
def test_undeclared_points_are_rejected(suffix, count):
    with pytest.raises(InputError, match=r"did not finish|header is wrong"):
        read_cloud(set_declared_count(suffix, count))


def test_concatenated_npy_arrays_are_rejected():
    with pytest.raises(InputError, match="several arrays"):
        read_cloud(ENCODED["npy"] * 2)


def test_false_las_point_offset_is_rejected():
    with pytest.raises(InputError, match="places the points at byte 4,294,967,295"):
        read_cloud(ENCODED["las"][:96] + b"\xff" * 4 + ENCODED["las"][100:])


@pytest.mark.parametrize("suffix", ENCODED)
@settings(max_examples=40)
@given(offset=st.integers(0, 560) | st.integers(-24, -5), noise=st.binary(min_size=1, max_size=4))
def test_corruption_yields_points_or_input_error(suffix, offset, noise):
    data = ENCODED[suffix][:offset] + noise + ENCODED[suffix][offset + len(noise) :]
    with contextlib.suppress(InputError):
        sweep = preprocess_bytes(data, f"a.{suffix}")
        assert len(sweep.xyz) == sweep.valid_mask.sum()


@pytest.mark.parametrize("suffix", ENCODED)
def test_point_and_byte_limits_are_enforced(suffix):
    assert len(read_cloud(ENCODED[suffix], limits=CloudLimits(max_points=321))) == 321
    with pytest.raises(LimitError, match="321 points, and the limit is 320"):
        read_cloud(ENCODED[suffix], limits=CloudLimits(max_points=320))
    with pytest.raises(LimitError, match="bytes"):
        read_cloud(ENCODED[suffix], limits=CloudLimits(max_bytes=1000))
