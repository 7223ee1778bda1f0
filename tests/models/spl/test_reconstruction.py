"""End-to-end reconstruction of simulated, synthetic and real scenes."""

import numpy as np
import pytest

from models.errors import InputError, LimitError
from models.spl.backends.interface import Kernels
from models.spl.capture.reader import OPENGL_TO_OPENCV
from models.spl.layers import render_layers
from models.spl.rays.pose_check import check_poses
from models.spl.reconstruction import create_trainer, extract_observations, reconstruct_scene
from models.spl.settings import ReconstructionSettings
from models.spl.simulate.screen import SimulationConfig, simulate_screen
from tests.models.spl.scenes import evaluate_pulse, make_capture, make_wall_arrays

BINS, FAST_SETTINGS = np.arange(160), ReconstructionSettings(steps=120)


def compute_inlier_fraction(depth, truth, mask, tolerance=0.2):
    return (abs(depth - truth) < tolerance)[mask & np.isfinite(truth)].mean()


def test_both_layers_are_accurate_at_captured_and_query_poses(small_simulation, kernels):
    reconstruction, truth = (
        reconstruct_scene(make_capture(small_simulation.capture), FAST_SETTINGS, kernels),
        small_simulation.truth,
    )
    layers, interior_mask, view_count = (
        reconstruction.layers,
        ~truth["edge"],
        len(reconstruction.anchors),
    )
    query_mask = (np.arange(len(interior_mask)) >= view_count)[:, None, None]
    for mask in (interior_mask & ~query_mask, interior_mask & query_mask):
        assert compute_inlier_fraction(layers.foreground, truth["foreground"], mask) > 0.93
        assert (
            compute_inlier_fraction(layers.hidden, truth["hidden"], mask & truth["behind_screen"])
            > 0.8
        )
        assert (
            compute_inlier_fraction(layers.hidden, truth["hidden"], mask & truth["object"]) > 0.85
        )
    assert (reconstruction.echo_state == truth["echo_state"])[
        interior_mask[:view_count]
    ].mean() > 0.97
    assert not (layers.hidden < layers.foreground).any()
    assert not layers.hidden_support[np.isnan(layers.hidden)].any()


def test_layers_are_equal_without_a_screen(kernels):
    simulation = simulate_screen(SimulationConfig.from_preset("tiny", screen="none"))
    reconstruction = reconstruct_scene(make_capture(simulation.capture), FAST_SETTINGS, kernels)
    np.testing.assert_array_equal(reconstruction.layers.hidden, reconstruction.layers.foreground)
    assert reconstruction.echo_state.max() == 1
    assert (
        compute_inlier_fraction(
            reconstruction.layers.hidden, simulation.truth["hidden"], ~simulation.truth["edge"]
        )
        > 0.9
    )


def test_reference_backend_matches_the_cpu_backend(tiny_simulation, kernels):
    capture, settings = make_capture(tiny_simulation.capture), ReconstructionSettings(steps=12)
    observations, depths = extract_observations(capture, settings, kernels), []
    for engine in (kernels, Kernels()):
        trainer = create_trainer(capture, observations, settings, engine)
        while trainer.completed_steps < trainer.total_steps:
            trainer.run_step()
        view = capture.header.query_poses, capture.rays
        depths.append(render_layers(trainer.field, trainer.occupancy, *view, engine).hidden)
    assert compute_inlier_fraction(*depths, True, 0.05) > 0.9


def make_screen_arrays(hidden_rate, screen_amplitude=2000.0):
    """Return a 32 × 32 capture of a screen at 4 m, with `hidden_rate` added to its echo."""
    return make_wall_arrays(
        np.zeros((32, 32, 1)) + 0.5 + screen_amplitude * evaluate_pulse(BINS - 40.0) + hidden_rate
    )


def test_hidden_layer_excludes_the_screen_where_there_is_no_far_echo(kernels):
    amplitudes = np.full((32, 32, 1), 200.0)
    amplitudes[:12] = 0  # No surface behind the screen.
    amplitudes[20:23, 14:17] = 0  # A patch with zero albedo on the wall.
    reconstruction = reconstruct_scene(
        make_capture(make_screen_arrays(amplitudes * evaluate_pulse(BINS - 90.0))),
        FAST_SETTINGS,
        kernels,
    )
    assert abs(reconstruction.layers.foreground - 4).max() < 0.1
    assert np.isnan(reconstruction.layers.hidden[0, :10]).all()
    assert abs(reconstruction.layers.hidden[0, 13:] - 9).max() < 0.2


def test_weak_echo_is_detected_by_pooling_neighbours(kernels):
    observations = extract_observations(
        make_capture(make_screen_arrays(7 * evaluate_pulse(BINS - 90.0))), FAST_SETTINGS, kernels
    )
    assert (abs(observations.classification.target_range[..., 1] - 9) < 0.4).mean() > 0.9


def test_secondary_screen_layer_is_not_the_far_anchor(kernels):
    hidden_rate = 400 * evaluate_pulse(BINS - 60.0) + 100 * evaluate_pulse(BINS - 120.0)
    anchors = extract_observations(
        make_capture(make_screen_arrays(hidden_rate)), FAST_SETTINGS, kernels
    ).classification.anchors
    assert abs(anchors - [4, 12]).max() < 0.3


def test_hot_and_dead_pixels_do_not_affect_the_depth(kernels):
    arrays = make_screen_arrays(200 * evaluate_pulse(BINS - 90.0))
    arrays["histograms"][5, 5] += np.random.default_rng(1).poisson(30, len(BINS))
    arrays["histograms"][9, 9], offset = 0, np.full((32, 32), 0.5)
    offset[20, 20] = np.nan
    reconstruction = reconstruct_scene(
        make_capture(arrays, range_offset=offset), FAST_SETTINGS, kernels
    )
    assert abs(reconstruction.layers.hidden - 8.5).max() < 0.2
    assert reconstruction.echo_state[0, [5, 9, 20], [5, 9, 20]].tolist() == [2, 0, 0]


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (2, 2)])
def test_captures_with_few_pixels_are_reconstructed(kernels, shape):
    arrays = make_wall_arrays(
        np.zeros((*shape, 1)) + 0.5 + 3000 * evaluate_pulse(BINS - 40.0), fov_deg=2
    )
    reconstruction = reconstruct_scene(
        make_capture(arrays), ReconstructionSettings(steps=60), kernels
    )
    assert abs(reconstruction.layers.foreground - 4).max() < 0.15


@pytest.mark.parametrize(("background_rate", "message"), [(0, "zero everywhere"), (2, "no echo")])
def test_capture_without_echoes_is_rejected(kernels, background_rate, message):
    with pytest.raises(InputError, match=message):
        reconstruct_scene(
            make_capture(make_wall_arrays(np.full((8, 8, 160), background_rate))),
            FAST_SETTINGS,
            kernels,
        )


def test_real_mannequin_matches_the_published_ranges(kernels, data_directory):
    capture = make_capture(dict(np.load(data_directory / "spl/real/mannequin.npz")))
    layers = reconstruct_scene(capture, ReconstructionSettings(), kernels).layers
    hidden = layers.hidden[0]
    regions = layers.foreground, hidden[15:32, 39:48], hidden[55:90, 35:55], hidden[2:30, 65:98]
    medians = [np.median(region) for region in regions]
    assert medians == pytest.approx([5.176, 7.194, 7.260, 7.588], abs=0.05)
    reference = np.load(data_directory / "spl/real/mannequin_reference.npz")["hidden"]
    errors = abs(hidden - reference)[np.isfinite(reference)]
    assert np.median(errors) < 0.045
    assert np.sqrt(np.mean(errors**2)) < 0.099


@pytest.fixture(scope="module")
def check_transformed_poses(small_simulation, kernels):
    capture = make_capture(small_simulation.capture)
    observations = extract_observations(capture, ReconstructionSettings(), kernels)
    measurements = (
        observations.classification.anchors,
        observations.classification.range_error,
        capture.rays,
    )

    def check_transformed(transform, **options):
        settings = ReconstructionSettings(**options)
        arrays = small_simulation.capture | {
            "poses": transform(small_simulation.capture["poses"].copy())
        }
        poses = make_capture(arrays, settings).header.poses
        return check_poses(*measurements, poses, observations.pulse_width_metres, settings)

    return check_transformed


def transform_translation(poses, view, shift=0.0, scale=1.0):
    poses[view, :3, 3] = poses[view, :3, 3] * scale + shift
    return poses


def test_pose_agreement_is_translation_invariant(check_transformed_poses):
    for shift in (0, 5e6):
        agreement, warnings = check_transformed_poses(
            lambda poses, shift=shift: transform_translation(poses, slice(None), shift)
        )
        assert agreement > 0.98
        assert not warnings
    assert check_transformed_poses(np.linalg.inv, invert_poses=True)[0] > 0.98


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (np.linalg.inv, {}, "set invert_poses=true$"),
        (lambda poses: poses @ OPENGL_TO_OPENCV, {}, "set pose_axes=opengl$"),
        (lambda poses: np.linalg.inv(poses @ OPENGL_TO_OPENCV), {}, "true and pose_axes=opengl"),
        (lambda poses: poses, {"pose_axes": "opengl"}, "set pose_axes=opencv$"),
        (lambda poses: transform_translation(poses, slice(None), scale=1000), {}, "millimetres"),
        (lambda poses: transform_translation(poses, slice(None), scale=1 / 0.3048), {}, "feet"),
        (
            lambda poses: np.linalg.inv(transform_translation(poses, slice(None), scale=1000)),
            {},
            "invert_poses=true.*millimetres",
        ),
        (lambda poses: transform_translation(poses, 2, 0.7), {}, r"`poses`\[2\]"),
        (lambda poses: poses[[2, 0, 3, 1]], {}, "disagree"),
    ],
)
def test_incorrect_poses_are_rejected_with_a_diagnosis(
    check_transformed_poses, transform, options, message
):
    with pytest.raises(InputError, match=message):
        check_transformed_poses(transform, **options)


def test_view_without_overlap_produces_a_warning(check_transformed_poses):
    assert (
        "`poses`[2] could not be checked"
        in check_transformed_poses(lambda poses: transform_translation(poses, 2, 100))[1][0]
    )


def test_outlier_pose_is_rejected_before_grid_allocation(small_simulation, kernels):
    capture = make_capture(
        small_simulation.capture
        | {"poses": transform_translation(small_simulation.capture["poses"].copy(), 2, 5e6)}
    )
    with pytest.raises(LimitError, match="the scene spans"):
        reconstruct_scene(capture, ReconstructionSettings(steps=1), kernels)
