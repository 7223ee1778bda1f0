"""The residuals of a sample of histograms under a sensor model."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.ndimage import uniform_filter1d

from models.array_types import Array
from models.spl.sensor.backscatter import render_echo_rate
from models.spl.sensor.echo_search import AMPLITUDE, ECHO_COUNT, FIT_COLUMN_COUNT, POSITION
from models.spl.sensor.impulse_response import ImpulseResponses

MIN_OUTLIER_Z_SCORE = 5.0  # of the counts in one pulse width
MODEL_TOLERANCE = 0.05  # the relative error of the expected counts that is treated as noise


@dataclass(frozen=True)
class SampleFit:
    """Histograms (P,B) and their echo fits."""

    counts: Array
    exposure: Array
    fits: Array
    responses: ImpulseResponses
    zero_bin: float  # the position of range 0

    @property
    def ranges(self) -> Array:
        """The range (P,) of each first echo, in bins."""
        return np.asarray(self.fits[:, POSITION] - self.zero_bin)

    def compute_outlier_fraction(self) -> float:
        """Return the fraction of rays with a significant residual in some pulse width."""
        expected = self._sum_windows(self.exposure * self._compute_rate(self.fits)).clip(0)
        observed = self._sum_windows(self.counts).clip(0)
        # The Anscombe transform gives Poisson counts unit variance.
        residual = 2 * (np.sqrt(observed + 0.375) - np.sqrt(expected + 0.375))
        z_scores = abs(residual) / np.sqrt(1 + MODEL_TOLERANCE**2 * expected)
        return float((z_scores.max(1) > MIN_OUTLIER_Z_SCORE).mean())

    def measure_delayed_ratio(self, rays: Array, delays: Array) -> tuple[Array, Array]:
        """Return the median excess in one pulse width at `delays` (D,), and its z-score.

        The delays and the excess are relative to the first echo of each of `rays`.
        """
        fits, exposure = self.fits[rays], self.exposure[rays]
        fits[:, ECHO_COUNT] = 1
        residual = (self.counts[rays] - exposure * self._compute_rate(fits)) / exposure.clip(0.01)
        residual = self._sum_windows(residual) / fits[:, AMPLITUDE, None]
        bins, bin_count = np.rint(fits[:, POSITION, None] + delays).astype(int), exposure.shape[1]
        ratios = np.take_along_axis(residual, bins.clip(0, bin_count - 1), 1) * (bins < bin_count)
        median = np.median(ratios, 0)
        # 1.86 converts the median absolute deviation to the standard error of a median.
        standard_error = 1.86 * np.median(abs(ratios - median), 0) / np.sqrt(len(rays))
        return median, median / standard_error.clip(1e-9)

    def _compute_rate(self, fits: Array) -> Array:
        rate = render_echo_rate(
            torch.from_numpy(fits), self.responses, self.counts.shape[1]
        ).numpy()
        rate[:, : fits.shape[1] - FIT_COLUMN_COUNT] += fits[:, FIT_COLUMN_COUNT:]
        return rate

    def _sum_windows(self, values: Array) -> Array:
        size = 2 * round(self.responses.width / 2) + 1
        return np.asarray(size * uniform_filter1d(values, size, axis=1, mode="constant"))
