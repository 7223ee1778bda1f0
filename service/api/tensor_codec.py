"""The message bodies of the Open Inference Protocol, with the binary tensor data extension."""

import io
import json
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from models.errors import InputError, LimitError
from models.segmentation.results import SegmentationResult

HEADER_LENGTH = "Inference-Header-Content-Length"
OUTPUT_DATATYPES = {"labels": "INT32", "confidence": "FP32", "logits": "FP32"}

_DTYPES: dict[str, np.dtype[Any]] = {
    "INT32": np.dtype("<i4"),
    "FP32": np.dtype("<f4"),
    "FP64": np.dtype("<f8"),
}
_MAX_JSON_BYTES = 32 * 2**20  # parsed JSON takes several times its size in memory
_MAX_JSON_ELEMENTS = 4_000_000
_MAX_COLUMNS = 16  # the npy reader takes a wider array with few rows to be channels-first

type Parameters = dict[str, str | bool | int | float]


class _InputTensor(BaseModel):
    name: Literal["points"]
    datatype: Literal["FP32", "FP64"]
    shape: tuple[NonNegativeInt, NonNegativeInt]
    parameters: Parameters | None = None
    data: Any = None


class _RequestedOutput(BaseModel):
    name: Literal["labels", "confidence", "logits"]
    parameters: Parameters | None = None


class _RequestHeader(BaseModel):
    id: str | None = None
    parameters: Parameters | None = None
    inputs: list[_InputTensor] = Field(min_length=1, max_length=1)
    outputs: list[_RequestedOutput] | None = None


@dataclass(frozen=True)
class InferenceRequest:
    id: str | None
    npy_file: bytes  # the `points` tensor
    parameters: Parameters  # without those of the protocol
    is_binary_by_output: dict[str, bool]  # the requested outputs, in order


def decode_request(body: bytes, header_length: str | None) -> InferenceRequest:
    """Parse `body`, whose JSON part has `header_length` bytes, or is all of it if that is None."""
    if header_length is None:
        json_bytes = len(body)
    elif not (header_length.isdecimal() and len(header_length) < 20) or (
        json_bytes := int(header_length)
    ) > len(body):
        raise InputError(f"{HEADER_LENGTH} must be from 0 to the body's size, {len(body)}")
    if json_bytes > _MAX_JSON_BYTES:
        raise LimitError(
            f"the JSON exceeds the limit of {_MAX_JSON_BYTES:,} bytes: send binary data"
        )
    try:
        header = _RequestHeader.model_validate_json(body[:json_bytes])
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        location = ".".join(map(str, first_error["loc"]))[:100] or "the inference request"
        raise InputError(f"{location}: {first_error['msg']}") from None

    parameters = dict(header.parameters or {})
    default_is_binary = parameters.pop("binary_data_output", False) is True
    outputs = header.outputs or [
        _RequestedOutput(name="labels"),
        _RequestedOutput(name="confidence"),
    ]
    is_binary_by_output: dict[str, bool] = {
        output.name: (output.parameters or {}).get("binary_data", default_is_binary) is True
        for output in outputs
    }
    if not header.outputs and parameters.get("logits") in (True, "true"):
        is_binary_by_output["logits"] = default_is_binary
    npy_file = _encode_npy(header.inputs[0], memoryview(body)[json_bytes:])
    return InferenceRequest(header.id, npy_file, parameters, is_binary_by_output)


def _encode_npy(tensor: _InputTensor, binary_data: memoryview) -> bytes:
    dtype, (point_count, column_count) = _DTYPES[tensor.datatype], tensor.shape
    if not 3 <= column_count <= _MAX_COLUMNS:
        raise InputError(f"points has {column_count} columns: send from 3 to {_MAX_COLUMNS}")
    content: bytes | memoryview = binary_data
    declared_bytes = (tensor.parameters or {}).get("binary_data_size", 0)
    if declared_bytes != len(binary_data):
        raise InputError(
            f"binary_data_size is {declared_bytes!r:.30}, "
            f"but {len(binary_data)} bytes follow the JSON"
        )
    if not declared_bytes and tensor.data is not None:
        try:
            with np.errstate(over="ignore"):
                content = np.asarray(tensor.data, dtype).tobytes()
        except (ValueError, TypeError, OverflowError):
            raise InputError("the data of points must be a regular array of numbers") from None
    if len(content) != point_count * column_count * dtype.itemsize:
        raise InputError(
            f"points has {len(content)} bytes of data, which does not match its shape "
            f"{list(tensor.shape)} and datatype {tensor.datatype}"
        )
    npy_header = {"descr": dtype.str, "fortran_order": False, "shape": tensor.shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), npy_header)
    return b"".join([buffer.getvalue(), content])


def encode_response(
    request: InferenceRequest, result: SegmentationResult
) -> tuple[bytes, int | None]:
    """Convert an npz `result`. Return the body and, if binary data follows, its JSON's length."""
    arrays, outputs, blobs = np.load(io.BytesIO(result.body)), [], []
    for name, is_binary in request.is_binary_by_output.items():
        datatype = OUTPUT_DATATYPES[name]
        array = np.ascontiguousarray(arrays[name], _DTYPES[datatype])
        output: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
        if is_binary:
            output["parameters"] = {"binary_data_size": array.nbytes}
            blobs.append(array.tobytes())
        elif array.size > _MAX_JSON_ELEMENTS:
            raise LimitError(
                f"{name} has {array.size:,} elements, which exceeds the limit of "
                f"{_MAX_JSON_ELEMENTS:,} for JSON: request binary data"
            )
        else:
            output["data"] = array.ravel().tolist()
        outputs.append(output)
    header = {
        "id": request.id or "",
        "model_name": result.model,
        "model_version": result.digest,
        "parameters": {"warnings": json.dumps(result.warnings)},
        "outputs": outputs,
    }
    header_json = json.dumps(header).encode()
    return b"".join([header_json, *blobs]), len(header_json) if blobs else None
