"""Synthetic cyclists, composed of a person and a bicycle, for data sets that have few real ones."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.random import Generator

from models.datasets.scans import Scan
from models.training.data.instance_paste import ObjectInstance
from models.training.data.transforms import make_yaw_matrix

REQUIRED_CLASS_NAMES = ("bicyclist", "person", "bicycle", "road")
MIN_REAL_RIDERS = 5  # With this many distinct real cyclists, none is synthesised.
VIEW_COUNT = 96


def synthesise_riders(
    instances: Sequence[ObjectInstance], class_names: Sequence[str]
) -> Iterator[ObjectInstance]:
    """Yield views that share one identity, if `class_names` includes `REQUIRED_CLASS_NAMES`."""
    if not set(REQUIRED_CLASS_NAMES) <= set(class_names):
        return
    rider_label, person_label, bicycle_label, road = map(class_names.index, REQUIRED_CLASS_NAMES)
    real_riders = {instance.identity for instance in instances if instance.label == rider_label}
    people = _select_densest_half(instances, person_label)
    bicycles = _select_densest_half(instances, bicycle_label)
    if not people or not bicycles or len(real_riders) >= MIN_REAL_RIDERS:
        return
    rng = np.random.default_rng(0)
    for _ in range(VIEW_COUNT):
        person, bicycle = people[rng.integers(len(people))], bicycles[rng.integers(len(bicycles))]
        scan = _compose_rider(person, bicycle, rng)
        scan.label[:] = rider_label
        yield ObjectInstance(scan, person.range_m, bicycle.radius_m, rider_label, road, ("", 0))


def _select_densest_half(instances: Sequence[ObjectInstance], label: int) -> list[ObjectInstance]:
    views = sorted((i for i in instances if i.label == label), key=lambda view: len(view.scan))
    return views[len(views) // 2 :]


def _compose_rider(person: ObjectInstance, bicycle: ObjectInstance, rng: Generator) -> Scan:
    """Place the person on the saddle, leaning along the bicycle, which has a random heading."""
    keep_probability = (bicycle.range_m / person.range_m) ** 1.5
    vehicle = bicycle.scan.select_points(rng.random(len(bicycle.scan)) < keep_probability)
    rotation = make_yaw_matrix(rng.uniform(0, 2 * np.pi))
    vehicle.xyz[:] = rotation @ vehicle.xyz
    long_axis = rotation[:2, :2] @ np.linalg.eigh(np.cov(bicycle.scan.xyz[:2]))[1][:, 1:]
    body = person.scan.copy()
    lean = rng.choice((-1, 1)) * rng.uniform(0.1, 0.6)
    body.xyz[:2] += long_axis * lean * ((body.xyz[2] - 0.9).clip(0) - 0.3)
    body.xyz[2] = rng.uniform(0.15, 0.3) + 0.87 * body.xyz[2]
    return body.append_points([vehicle])
