"""One estimate of the unit and the up direction for all the sweeps of a sensor."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from models.clouds.options import SensorOptions
from models.clouds.point_cloud import PointCloud
from models.clouds.preprocessing.sweep import preprocess_cloud
from models.clouds.preprocessing.training_statistics import TrainingData
from models.errors import InputError
from models.geometry.orientation.result import Orientation, find_consensus

MAX_SAMPLE_COUNT = 7


def estimate_sensor_orientation[Source](
    sources: Sequence[Source], read_source: Callable[[Source], PointCloud], sensor: SensorOptions
) -> Orientation | None:
    """Return the consensus of evenly spaced `sources`, or None if they have none.

    An unreadable source is skipped, because its error is reported when it is labelled.
    """
    if sensor.up and sensor.units:
        return None
    estimates = []
    for index in np.linspace(0, len(sources) - 1, min(len(sources), MAX_SAMPLE_COUNT)):
        with suppress(InputError, OSError):
            cloud = read_source(sources[round(index)])
            if estimate := preprocess_cloud(cloud, sensor, TrainingData()).frame.estimate:
                estimates.append(estimate)
    return find_consensus(estimates)
