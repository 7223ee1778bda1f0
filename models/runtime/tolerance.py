"""The comparison that an engine's self-check makes against the reference implementation."""

from torch import Tensor

from models.errors import EngineError


def require_close(
    actual: Tensor, expected: Tensor, *, tolerance: float, engine_name: str, quantity: str
) -> None:
    """Raise `EngineError` unless max|actual - expected| ≤ tolerance · max|expected|.

    The tensors may be on any devices. A NaN in either one fails the comparison. `engine_name`
    and `quantity` identify the result in the error message.
    """
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    max_error, max_magnitude = (actual - expected).abs().max(), expected.abs().max()
    if not max_error <= tolerance * max_magnitude:
        raise EngineError(
            f"the {engine_name} engine failed its self-check: {quantity} differs from the "
            f"reference by {max_error:.2g}, and the tolerance is {tolerance:g} times the largest "
            f"magnitude, {max_magnitude:.2g}. Choose another engine or precision"
        )
