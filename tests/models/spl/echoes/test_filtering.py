"""Selection of the opaque surface among the echoes behind a screen."""

import numpy as np

from models.spl.echoes.filtering import ECHO_POSITION, EchoSelector
from models.spl.sensor.echo_search import (
    AMPLITUDE,
    ECHO_COUNT,
    EVIDENCE,
    FIT_COLUMN_COUNT,
    POSITION,
)

ROWS, COLUMNS = np.mgrid[:32, :40]


def select_far_positions(positions):
    """Select among `positions` (H,W,3), padded with NaN. Earlier echoes are stronger."""
    positions = np.sort(positions)
    fits = np.zeros((*ROWS.shape, FIT_COLUMN_COUNT), np.float32)
    fits[..., POSITION : POSITION + 3] = np.nan_to_num(positions)
    fits[..., AMPLITUDE : AMPLITUDE + 3] = 2000, 500, 100
    fits[..., EVIDENCE : EVIDENCE + 3] = 1000
    fits[..., ECHO_COUNT] = np.isfinite(positions).sum(-1)
    selector = EchoSelector(fits, np.zeros(ROWS.shape), tolerance=4.5, penalty=13)
    return selector.select_pairs(selector.echoes)[..., 1, ECHO_POSITION]


def test_slanted_second_screen_is_skipped_even_if_an_object_is_close_behind_it():
    second_screen = 45 + 0.5 * COLUMNS
    expected = np.where(abs(ROWS - 16) < 6, second_screen + 8, 110)
    positions = np.stack([25 + 0 * expected, second_screen, expected], -1)
    np.testing.assert_allclose(select_far_positions(positions), expected)


def test_object_is_retained_where_its_outline_transmits():
    radius = np.hypot(ROWS - 16, COLUMNS - 20)
    surfaces = 25 + 0 * radius, np.where(radius < 11, 60, np.nan), np.where(radius > 9, 80, np.nan)
    actual = select_far_positions(np.stack(surfaces, -1))
    np.testing.assert_allclose(actual, np.where(radius < 11, 60, 80))
