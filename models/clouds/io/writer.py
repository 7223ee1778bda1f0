"""Deterministic encoding of a labelled cloud in an output format."""

import io
from typing import Any

import numpy as np
import orjson

from models.clouds.io.registry import load_writer
from models.clouds.labelled_cloud import LabelledCloud

FORMAT_VERSION = 1  # The version of json and npz results.


def encode_labelled_cloud(result: LabelledCloud, output_format: str) -> bytes:
    """Encode `result`. A writer appends to `result.warnings` if it has to omit data."""
    if output_format == "label":
        return result.get_raw_ids().tobytes()
    if output_format == "json":
        return _encode_json(result)
    if output_format == "npz":
        return _encode_npz(result)
    return load_writer(output_format)(result)


def _encode_json(result: LabelledCloud) -> bytes:
    categories = result.scheme.categories
    document = {
        "format_version": FORMAT_VERSION,
        **result.metadata,
        "warnings": result.warnings,
        "classes": result.scheme.names,
        "raw_ids": [category.raw_ids[0] for category in categories],
        "colours": [category.colour for category in categories],
        "labels": np.ascontiguousarray(result.labels),
        "confidence": np.ascontiguousarray(result.confidence),
    }
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)


def _encode_npz(result: LabelledCloud) -> bytes:
    arrays: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        # Metadata is stored as JSON strings, because loading a dict would require pickle.
        **{name: orjson.dumps(value).decode() for name, value in result.metadata.items()},
        "warnings": np.array(result.warnings, str),
        "classes": result.scheme.names,
        "raw_ids": [category.raw_ids[0] for category in result.scheme.categories],
        "labels": result.labels,
        "confidence": result.confidence,
    }
    if result.logits is not None:
        arrays["logits"] = result.logits
    stream = io.BytesIO()
    np.savez(stream, **arrays)
    return stream.getvalue()
