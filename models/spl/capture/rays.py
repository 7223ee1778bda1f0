"""Per-pixel ray directions under OpenCV's camera model."""

import numpy as np

from models.array_types import Array

MAX_NEWTON_ITERATIONS = 30
RESIDUAL_TOLERANCE = 1e-9  # In normalised image coordinates, on the plane z = 1.


def build_camera_matrix(fx: float, fy: float, cx: float, cy: float) -> Array:
    """Return the 3 × 3 matrix for the focal lengths and the principal point, in pixels."""
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], np.float64)


def compute_pixel_rays(
    intrinsics: Array, distortion: Array, row_count: int, column_count: int
) -> Array:
    """Return unit rays (H, W, 3), with pixel centres at integer coordinates.

    `distortion` is (k1, k2, p1, p2, k3). The radial polynomial may reach its maximum inside the
    image. Pixels beyond that radius have no solution, and their rays are NaN.
    """
    (fx, skew, cx), (_, fy, cy), _ = intrinsics
    row, column = np.indices((row_count, column_count), dtype=np.float64).reshape(2, -1)
    y = (row - cy) / fy
    x = (column - cx - skew * y) / fx
    with np.errstate(all="ignore"):
        if distortion.any():
            x, y = _undistort_points(x, y, distortion)
        rays = np.stack([x, y, np.ones_like(x)], axis=-1).reshape(row_count, column_count, 3)
        return np.asarray(rays / np.linalg.norm(rays, axis=-1, keepdims=True))


def _undistort_points(
    distorted_x: Array, distorted_y: Array, distortion: Array
) -> tuple[Array, Array]:
    """Invert `distortion` by Newton's method, and return NaN where it does not converge.

    Fixed-point iteration, which OpenCV uses, stalls in the corners of a wide-angle lens.
    """
    k1, k2, p1, p2, k3 = distortion
    # The radial polynomial is monotonic up to the first positive root of its derivative.
    roots = np.roots([7 * k3, 5 * k2, 3 * k1, 1])
    max_r2 = min((root.real for root in roots if root.imag == 0 and root.real > 0), default=np.inf)
    solution = np.full((2, len(distorted_x)), np.nan)
    remaining = np.arange(len(distorted_x))
    initial_scale = np.minimum(1, np.sqrt(0.5 * max_r2 / (distorted_x**2 + distorted_y**2)))
    x, y = distorted_x * initial_scale, distorted_y * initial_scale
    for _ in range(MAX_NEWTON_ITERATIONS):
        r2 = x * x + y * y
        radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
        radial_slope = 2 * (k1 + r2 * (2 * k2 + r2 * 3 * k3))
        residual_x = x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x) - distorted_x[remaining]
        residual_y = y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y) - distorted_y[remaining]
        converged = (np.hypot(residual_x, residual_y) < RESIDUAL_TOLERANCE) & (r2 < max_r2)
        solution[:, remaining[converged]] = x[converged], y[converged]
        if converged.all():
            break
        # The elements of the symmetric Jacobian.
        j_xx = radial + radial_slope * x * x + 2 * p1 * y + 6 * p2 * x
        j_yy = radial + radial_slope * y * y + 6 * p1 * y + 2 * p2 * x
        j_xy = radial_slope * x * y + 2 * p1 * x + 2 * p2 * y
        step = np.array(
            [j_yy * residual_x - j_xy * residual_y, j_xx * residual_y - j_xy * residual_x]
        )
        step /= j_xx * j_yy - j_xy * j_xy
        # Limit the step length, which is unbounded where the Jacobian is nearly singular.
        step *= np.minimum(1, (0.1 + np.sqrt(r2) / 2) / np.hypot(*step))
        x, y = (x - step[0])[~converged], (y - step[1])[~converged]
        remaining = remaining[~converged]
    return solution[0], solution[1]
