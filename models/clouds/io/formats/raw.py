"""Headerless binary rows, as in KITTI's and nuScenes' `.bin` files.

The file size does not determine the layout: a typical five-column nuScenes scan also divides into
four columns. However, each column has its own distribution, and a wrong column count mixes them.
The column count is therefore the period that best predicts a value from its index.
"""

import math

import numpy as np

from models.array_types import Array, DType
from models.clouds.io.columns import are_plausible_floats, build_unnamed_cloud, get_requested_names
from models.clouds.options import CloudLimits, SensorOptions
from models.clouds.point_cloud import PointCloud, subsample_rows, unpack_records
from models.errors import InputError

MAX_PERIOD = 16
WINDOW_COUNT, WINDOW_LENGTH = 32, 64  # The sample consists of windows of consecutive values.
SAMPLE_SIZE = WINDOW_COUNT * WINDOW_LENGTH
SMALL_SAMPLE_SIZE = 48  # Statistics of this many values or fewer are unreliable.
_MAX_COORDINATE = 1e12
_LAYOUT_HINT = "specify the layout, as in columns=4 or columns=x,y,z,intensity,ring"
_TYPES_HINT = "specify each column and its type, as in columns=x,y,z,intensity:u1,ring:u2"


def read_raw(data: bytes, sensor: SensorOptions, limits: CloudLimits) -> PointCloud:
    if sensor.columns:
        dtypes = ["<" + (column.partition(":")[2] or "f4") for column in sensor.columns]
        names = get_requested_names(sensor, len(dtypes))
        record_dtype = np.dtype(list(zip(names, dtypes, strict=True)))
        description = f"columns= lists {len(dtypes)} columns"
        _check_file_size(len(data), record_dtype.itemsize, description, limits)
        cloud = PointCloud("bin", unpack_records(np.frombuffer(data, record_dtype)))
        _check_requested_layout(data, record_dtype, cloud)
        return cloud
    dtype, column_count = _detect_layout(data)
    description = f"the values form {column_count} {dtype.name} columns"
    _check_file_size(len(data), column_count * dtype.itemsize, description, limits)
    table = np.frombuffer(data, dtype).reshape(-1, column_count)
    cloud = build_unnamed_cloud("bin", list(table.T), sensor)
    if column_count > 5:
        cloud.warnings.append(f"{description}, which is unusual: if that is wrong, {_LAYOUT_HINT}")
    return cloud


def _check_requested_layout(data: bytes, record_dtype: DType, cloud: PointCloud) -> None:
    """Reject a layout that divides the file size but contradicts the values."""
    column_count, dtype = len(cloud.fields), record_dtype[0]
    axis_samples = (subsample_rows(cloud.fields[name], 256) for name in cloud.get_axis_names())
    if not all(are_plausible_floats(sample, _MAX_COORDINATE) for sample in axis_samples):
        raise InputError(f"with these columns=, x, y and z are not coordinates: {_TYPES_HINT}")
    if dtype.kind != "f" or any(values.dtype != dtype for values in cloud.fields.values()):
        return
    with np.errstate(all="ignore"):
        indices, sample = _sample_values(np.frombuffer(data, dtype))
        period = _detect_period(indices, sample) if len(indices) > 10 * SMALL_SAMPLE_SIZE else None
    if _is_widened_float32(indices, sample):
        raise InputError("the values are float64: specify that, as in columns=x:f8,y:f8,z:f8")
    if period and math.gcd(period, column_count) < min(period, column_count):
        raise InputError(
            f"columns= lists {column_count} columns, but the values in these {len(data):,} bytes "
            f"have a period of {period}: set columns={period}, or omit the option"
        )


def _check_file_size(size: int, record_size: int, description: str, limits: CloudLimits) -> None:
    if remainder := size % record_size:
        raise InputError(
            f"{description}, or {record_size} bytes per point, but the file's {size:,} bytes leave "
            f"a remainder of {remainder}: it is truncated or has another layout "
            f"({_describe_fitting_layouts(size)}). Copy it again, or {_LAYOUT_HINT}"
        )
    limits.check_points(size // record_size)


def _describe_fitting_layouts(size: int) -> str:
    column_counts = [str(count) for count in range(3, 9) if size % (4 * count) == 0]
    return f"its size fits {' or '.join(column_counts) or 'no common number of'} float32 columns"


def _detect_layout(data: bytes) -> tuple[DType, int]:
    """Return the dtype and the column count of `data`."""
    size = len(data)
    for dtype in (np.dtype("<f4"), np.dtype("<f8")):
        with np.errstate(all="ignore"):
            indices, sample = _sample_values(np.frombuffer(data, dtype, size // dtype.itemsize))
            period = _detect_period(indices, sample)
            if _is_widened_float32(indices, sample):
                continue
            if not are_plausible_floats(sample[indices % (period or 3) < 3], _MAX_COORDINATE):
                continue
            column_count = period or _infer_column_count(indices, sample, size, dtype.itemsize)
        if column_count:
            # Two 22-byte records of mixed types have the same period as 11 float32 columns.
            attributes = [sample[indices % column_count == i] for i in range(3, column_count)]
            if len(attributes) > 2 and not all(are_plausible_floats(a, 1e20) for a in attributes):
                raise InputError(f"these {size:,} bytes mix floats with other types: {_TYPES_HINT}")
            return dtype, column_count
        if size % 4:
            raise InputError(
                f"the file's {size:,} bytes are not a multiple of the float32 size: it is "
                "truncated, or is not a raw cloud. Copy it again, or set format="
            )
        raise InputError(
            f"the layout of these {size:,} bytes is ambiguous ({_describe_fitting_layouts(size)}, "
            f"and the values have no period): unless the file is truncated, {_LAYOUT_HINT}"
        )
    raise InputError(
        f"these {size:,} bytes do not decode as float32 or float64 coordinates: if the file is "
        f"in another format, set format=; if it mixes types, {_TYPES_HINT}"
    )


def _sample_values(values: Array) -> tuple[Array, Array]:
    """Return the indices and float64 values of evenly spaced windows, excluding filler."""
    if len(values) <= SAMPLE_SIZE:
        indices = np.arange(len(values))
    else:
        starts = np.linspace(0, len(values) - WINDOW_LENGTH, WINDOW_COUNT).astype(np.intp)
        indices = (starts[:, None] + np.arange(WINDOW_LENGTH)).ravel()
    indices = _exclude_filler(values, indices)
    if len(indices) < SAMPLE_SIZE // 8 < len(values):  # The windows hold mostly filler.
        nonzero_indices = np.flatnonzero(np.abs(values) > 0)[:SAMPLE_SIZE]
        if len(nonzero_indices) > 2 * len(indices):
            indices = nonzero_indices
    return indices, values[indices].astype(np.float64)


def _exclude_filler(values: Array, indices: Array) -> Array:
    """Remove runs of four or more zeros or NaNs, whose period is unrelated to the row length."""
    if len(indices) < 4:
        return indices
    is_filler = ~(np.abs(values[indices]) > 0)
    run_starts = is_filler[:-3] & is_filler[1:-2] & is_filler[2:-1] & is_filler[3:]
    retained_indices: Array = indices[np.convolve(run_starts, np.ones(4)) == 0]
    return retained_indices


def _detect_period(indices: Array, sample: Array) -> int | None:
    """Select a period by analysis of variance on the ranks of the values and their magnitudes."""
    count = len(sample)
    if count < 12:
        return None
    features = [_compute_centred_ranks(sample), _compute_centred_ranks(abs(sample))]
    sums_of_squares = [float(feature @ feature) + 1e-9 for feature in features]
    explained = {1: 0.0}  # The fraction of the variance that each period explains.
    for period in range(2, min(MAX_PERIOD, count // 3) + 1):
        columns = indices % period
        column_sizes = np.maximum(np.bincount(columns), 1)
        explained[period] = sum(
            float((np.bincount(columns, feature) ** 2 / column_sizes).sum()) / total / len(features)
            for feature, total in zip(features, sums_of_squares, strict=True)
        )
    # The Bayesian information criterion penalises long periods, which explain more by chance.
    best = min(explained, key=lambda p: count * np.log(1.001 - explained[p]) + p * np.log(count))
    if best < 3:
        return None
    # Lasers that fire in sequence add a period of several rows, so prefer a divisor that fits.
    for period in range(3, best):
        if best % period == 0 and (
            explained[period] >= 0.75 * explained[best]
            or _are_groups_points(indices % best, sample, period)
        ):
            return period
    return best


def _compute_centred_ranks(values: Array) -> Array:
    """Return the rank of each value minus the mean rank. Tied values share their mean rank."""
    _, inverse, tie_counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Array = (np.cumsum(tie_counts) - tie_counts / 2)[inverse] - len(values) / 2
    return ranks


def _are_groups_points(columns: Array, sample: Array, group_size: int) -> bool:
    """Return whether every `group_size` columns hold signed coordinates and then an intensity."""
    if group_size < 4 or (sample[columns % group_size == 3] < 0).any():
        return False
    coordinates = [
        sample[(columns // group_size == group) & (columns % group_size < 3)]
        for group in range(int(columns.max()) // group_size + 1)
    ]
    return all((xyz < 0).any() and (np.abs(xyz) > 1).any() for xyz in coordinates)


def _is_widened_float32(indices: Array, sample: Array) -> bool:
    """Detect float32 data saved as float64, in which the low 29 bits of each value are zero."""
    low_words, high_words = (
        sample[indices % 2 == parity].astype("<f4").view("<u4") << 3 for parity in (0, 1)
    )
    return len(sample) > SMALL_SAMPLE_SIZE and not low_words.any() and bool(high_words.any())


def _infer_column_count(indices: Array, sample: Array, size: int, itemsize: int) -> int | None:
    """Infer the column count of values that have no detectable period from the file `size`."""
    candidates = [count for count in (4, 5, 3) if size % (count * itemsize) == 0]
    if not len(sample):  # The file is empty or all filler, so no layout yields a valid point.
        return candidates[0] if candidates else None
    in_unit_range = ~((sample < 0) | (sample > 1))
    if 4 in candidates and in_unit_range[indices % 4 == 3].all() and not in_unit_range.all():
        return 4  # Only the fourth column is in the range of KITTI's remission.
    candidates = [count for count in candidates if not (sample[indices % count == 3] < 0).any()]
    if len(candidates) == 1 and (len(sample) <= SMALL_SAMPLE_SIZE or candidates == [4]):
        return candidates[0]
    return None
