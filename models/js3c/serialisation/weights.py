"""Strict loading of a state dict into a network."""

from collections.abc import Mapping

from torch import Tensor

from models.errors import ModelError
from models.js3c.network import SegmentationNet
from models.js3c.serialisation.manifest import Manifest

_MAX_REPORTED_MISMATCHES = 3


def build_network(manifest: Manifest, state: Mapping[str, Tensor]) -> SegmentationNet:
    """Return the network of `manifest` with the weights `state`, which must all be finite."""
    network = SegmentationNet(manifest.architecture, len(manifest.scheme.categories))
    require_matching_shapes(state, network.state_dict())
    for name, tensor in state.items():
        if not tensor.isfinite().all():
            raise ModelError(
                f"the tensor {name} contains NaN or infinity: use an earlier checkpoint"
            )
    network.load_state_dict(state)
    return network


def require_matching_shapes(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Raise `ModelError` unless the two state dicts have the same keys and tensor shapes."""
    mismatches = [f"{name} is missing" for name in expected if name not in actual]
    for name, tensor in actual.items():
        if name not in expected:
            mismatches.append(f"{name} is unexpected")
        elif tensor.shape != expected[name].shape:
            mismatches.append(
                f"{name} has shape {tuple(tensor.shape)}, not {tuple(expected[name].shape)}"
            )
    if mismatches:
        summary = "; ".join(mismatches[:_MAX_REPORTED_MISMATCHES])
        if (omitted_count := len(mismatches) - _MAX_REPORTED_MISMATCHES) > 0:
            summary += f"; and {omitted_count} more"
        raise ModelError(f"the weights do not match the network's architecture: {summary}")
