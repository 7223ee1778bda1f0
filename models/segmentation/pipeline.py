"""The entry points of segmentation, which the command line and the workers both call."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from models.clouds.io.reader import import_format_modules, read_cloud
from models.clouds.io.writer import encode_labelled_cloud
from models.clouds.labelled_cloud import LabelledCloud
from models.clouds.options import (
    INPUT_FORMATS,
    MEDIA_TYPES,
    OUTPUT_FORMATS,
    CloudLimits,
    SensorOptions,
)
from models.clouds.point_cloud import PointCloud
from models.clouds.preprocessing.sweep import PreprocessedSweep, preprocess_cloud
from models.errors import EchosweepError
from models.geometry.orientation.result import Orientation
from models.segmentation.diagnostics import check_labels, check_sweep
from models.segmentation.options import SegmentOptions
from models.segmentation.results import SegmentationResult
from models.segmentation.segmenter import Prediction, PredictionRequest, Segmenter


@dataclass(frozen=True)
class SegmentationRequest:
    """The contents of one point cloud file, and the options for segmenting it."""

    data: bytes
    options: SegmentOptions = SegmentOptions()
    filename: str | None = None
    model_name: str = "starter"
    consensus: Orientation | None = None  # estimated from other files of the same sensor


class _DecodedRequest(NamedTuple):
    request: SegmentationRequest
    cloud: PointCloud
    sweep: PreprocessedSweep
    read_seconds: float


def segment_file(
    data: bytes,
    options: SegmentOptions,
    segmenter: Segmenter,
    *,
    filename: str | None = None,
    model_name: str = "starter",
    limits: CloudLimits = CloudLimits(),
    consensus: Orientation | None = None,
) -> SegmentationResult:
    """Segment the contents of one file. An invalid file raises `InputError` or `LimitError`."""
    request = SegmentationRequest(data, options, filename, model_name, consensus)
    (outcome,) = segment_files([request], segmenter, limits)
    if isinstance(outcome, EchosweepError):
        raise outcome
    return outcome


def segment_files(
    requests: Sequence[SegmentationRequest],
    segmenter: Segmenter,
    limits: CloudLimits = CloudLimits(),
) -> list[SegmentationResult | EchosweepError]:
    """Segment several files as one batch. An invalid file gets its error as its result."""
    outcomes: dict[int, SegmentationResult | EchosweepError] = {}
    batch: dict[int, _DecodedRequest] = {}
    for index, request in enumerate(requests):
        try:
            batch[index] = _decode_request(request, segmenter, limits)
        except EchosweepError as error:
            outcomes[index] = error

    start_time = time.perf_counter()
    predictions = segmenter.predict_batch(
        [
            PredictionRequest(sweep.xyz, sweep.intensity, req.options.votes, req.options.logits)
            for req, _, sweep, _ in batch.values()
        ]
    )
    predict_seconds = time.perf_counter() - start_time

    for (index, decoded), prediction in zip(batch.items(), predictions, strict=True):
        if isinstance(prediction, EchosweepError):
            outcomes[index] = prediction
            continue
        try:
            outcomes[index] = _encode_result(decoded, prediction, segmenter, predict_seconds)
        except EchosweepError as error:
            outcomes[index] = error
    return [outcomes[index] for index in range(len(requests))]


def segment_cloud(
    cloud: PointCloud, options: SegmentOptions, segmenter: Segmenter, model_name: str
) -> tuple[PreprocessedSweep, LabelledCloud]:
    """Segment a cloud that is already decoded, such as a message of a ROS bag."""
    sweep = preprocess_cloud(cloud, options.sensor, segmenter.manifest.data)
    prediction = segmenter.predict(sweep.xyz, sweep.intensity, options.votes, options.logits)
    return sweep, _build_labelled_cloud(cloud, sweep, prediction, options, segmenter, model_name)


def warm_up_pipeline(segmenter: Segmenter) -> None:
    """Compile the kernels and import every format's library before the first request."""
    segmenter.warm_up()
    import_format_modules()
    # The points are enough, and spread widely enough, for the orientation search to run.
    data = (8 * np.random.default_rng(0).random((2048, 4), np.float32)).tobytes()
    cloud = read_cloud(data, SensorOptions(columns=("x", "y", "z", "intensity")))
    _, labelled_cloud = segment_cloud(cloud, SegmentOptions(votes=1), segmenter, "")
    for output_format in OUTPUT_FORMATS:
        body = encode_labelled_cloud(labelled_cloud, output_format)
        if output_format in INPUT_FORMATS:
            read_cloud(body, format=output_format)


def _decode_request(
    request: SegmentationRequest, segmenter: Segmenter, limits: CloudLimits
) -> _DecodedRequest:
    start_time, options = time.perf_counter(), request.options
    cloud = read_cloud(
        request.data,
        options.sensor,
        format=options.format,
        filename=request.filename,
        limits=limits,
    )
    sweep = preprocess_cloud(cloud, options.sensor, segmenter.manifest.data, request.consensus)
    return _DecodedRequest(request, cloud, sweep, time.perf_counter() - start_time)


def _encode_result(
    decoded: _DecodedRequest, prediction: Prediction, segmenter: Segmenter, predict_seconds: float
) -> SegmentationResult:
    request, cloud, sweep, read_seconds = decoded
    start_time, options = time.perf_counter(), request.options
    labelled_cloud = _build_labelled_cloud(
        cloud, sweep, prediction, options, segmenter, request.model_name
    )
    body = encode_labelled_cloud(labelled_cloud, options.output)
    write_seconds = time.perf_counter() - start_time
    return SegmentationResult(
        media_type=MEDIA_TYPES[options.output],
        model=request.model_name,
        digest=segmenter.manifest.digest,
        point_count=len(cloud),
        warnings=labelled_cloud.warnings,
        stage_seconds={"read": read_seconds, "predict": predict_seconds, "write": write_seconds},
        body=body,
        input_metadata=sweep.input_metadata,
    )


def _build_labelled_cloud(
    cloud: PointCloud,
    sweep: PreprocessedSweep,
    prediction: Prediction,
    options: SegmentOptions,
    segmenter: Segmenter,
    model_name: str,
) -> LabelledCloud:
    """Scatter `prediction` to the rows of `cloud`, and add the metadata and the warnings."""
    manifest, logits = segmenter.manifest, prediction.logits
    class_names = manifest.scheme.names
    histogram = np.bincount(prediction.labels, minlength=len(class_names))
    class_counts = dict(zip(class_names, histogram.tolist(), strict=True))
    model_metadata = {
        "name": model_name,
        "digest": manifest.digest,
        "votes": options.votes or manifest.votes,
        "engine": segmenter.engine.name,
        "precision": segmenter.engine.precision,
    }
    diagnostics = check_sweep(sweep, manifest) + check_labels(class_counts, prediction.confidence)
    return LabelledCloud(
        cloud,
        manifest.scheme,
        labels=sweep.scatter_to_input_rows(prediction.labels, -1),
        confidence=sweep.scatter_to_input_rows(prediction.confidence, 0),
        logits=None if logits is None else sweep.scatter_to_input_rows(logits, 0),
        warnings=sweep.warnings + diagnostics,
        metadata={"model": model_metadata, "input": sweep.input_metadata, "counts": class_counts},
        preprocessed_xyz=sweep.xyz,
    )
