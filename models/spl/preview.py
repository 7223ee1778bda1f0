"""Draws preview.png: both depth layers, the echo states, impulse responses and waveforms."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from models.array_types import Array
from models.spl.fields.renderer import predict_counts
from models.spl.fitting.trainer import FieldTrainer
from models.spl.rays.ray_classes import SHARED_SURFACE, TWO_RETURNS
from models.spl.reconstruction import Observations, Reconstruction

# Layout dimensions, in pixels.
PANEL_WIDTH, IMAGE_HEIGHT, PLOT_HEIGHT, TITLE_HEIGHT, MARGIN = 420, 315, 190, 26, 16
BACKGROUND_COLOUR, TEXT_COLOUR, BAR_COLOUR = "#ffffff", "#1f2430", "#b9bfca"
VISIBLE_COLOUR, HIDDEN_COLOUR = "#2a6fdb", "#e8710a"
NO_DATA_COLOUR = (235, 237, 241)
DEPTH_COLORMAP = np.array(
    [[253, 231, 76], [240, 130, 50], [190, 50, 110], [90, 50, 160], [20, 40, 90]]
)
ECHO_STATE_COLOURS = np.array([NO_DATA_COLOUR, (42, 111, 219), (232, 113, 10)], np.uint8)
MAX_WAVEFORM_COUNT = 5


class _Series(NamedTuple):
    """One data series of a plot. It is drawn as bars if `colour` is `BAR_COLOUR`."""

    ranges: Array
    values: Array
    colour: str


type _Plot = tuple[str, list[_Series]]  # The title and the data series.


def draw_preview(reconstruction: Reconstruction) -> Image.Image:
    """Draw the captured view with the most two-return rays, or else the middle view."""
    width = 3 * PANEL_WIDTH + 4 * MARGIN
    height = IMAGE_HEIGHT + 2 * PLOT_HEIGHT + 3 * TITLE_HEIGHT + 4 * MARGIN
    preview = Image.new("RGB", (width, height), BACKGROUND_COLOUR)
    canvas = ImageDraw.Draw(preview)
    canvas.font = ImageFont.load_default(14)
    echo_state, layers = reconstruction.echo_state, reconstruction.layers
    two_return_counts = (echo_state == 2).sum((1, 2))
    view = int(two_return_counts.argmax()) if two_return_counts.any() else len(echo_state) // 2

    panels = [
        _build_depth_panel(f"Foreground, view {view}", layers.foreground[view]),
        _build_depth_panel("Hidden", layers.hidden[view]),
        ("Returns: none (grey), one (blue), two (orange)", ECHO_STATE_COLOURS[echo_state[view]]),
    ]
    for column, (title, pixels) in enumerate(panels):
        left, image = MARGIN + column * (PANEL_WIDTH + MARGIN), Image.fromarray(pixels)
        scale = min(PANEL_WIDTH / image.width, IMAGE_HEIGHT / image.height)
        size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
        preview.paste(image.resize(size, Image.Resampling.NEAREST), (left, MARGIN + TITLE_HEIGHT))
        canvas.text((left, MARGIN), title, TEXT_COLOUR)

    plots = [
        _build_response_plot(reconstruction.observations),
        *_build_waveform_plots(reconstruction, view),
    ]
    for index, (title, series) in enumerate(plots):
        row, column = divmod(index, 3)
        left = MARGIN + column * (PANEL_WIDTH + MARGIN)
        top = IMAGE_HEIGHT + TITLE_HEIGHT + 2 * MARGIN + row * (PLOT_HEIGHT + TITLE_HEIGHT + MARGIN)
        canvas.text((left, top), title, TEXT_COLOUR)
        _draw_plot(canvas, left, top + TITLE_HEIGHT, series)
    return preview


def _build_depth_panel(name: str, depth: Array) -> tuple[str, Array]:
    """Return the title and the RGB pixels (H, W, 3) for the depth map `depth`."""
    surface_mask = np.isfinite(depth)
    pixels = np.full((*depth.shape, 3), NO_DATA_COLOUR, np.uint8)
    if not surface_mask.any():
        return f"{name}: no surface", pixels
    ranges = depth[surface_mask]
    near, far = np.quantile(ranges, [0.02, 0.98])
    far = max(far, near + 0.1)
    stops = np.linspace(near, far, len(DEPTH_COLORMAP))
    channels = [np.interp(ranges, stops, channel) for channel in DEPTH_COLORMAP.T]
    pixels[surface_mask] = np.stack(channels, -1)
    return f"{name}: {near:.2f} m (yellow) to {far:.2f} m (blue)", pixels


def _build_response_plot(observations: Observations) -> _Plot:
    responses = observations.calibration.responses
    plotted_mask = abs(responses.times - responses.width) < 3 * responses.width + 2
    ranges = responses.times[plotted_mask] * observations.bin_metres
    return "Responses: visible (blue), hidden (orange)", [
        _Series(ranges, responses.visible[plotted_mask], VISIBLE_COLOUR),
        _Series(ranges, responses.hidden[plotted_mask], HIDDEN_COLOUR),
    ]


def _build_waveform_plots(reconstruction: Reconstruction, view: int) -> list[_Plot]:
    """Return plots of the measured and the predicted counts of some rays of `view`."""
    observations = reconstruction.observations
    ray_class = observations.classification.ray_class[view]
    anchors = observations.classification.anchors[view].reshape(-1, 2)
    pixels = _select_waveform_pixels(ray_class, anchors)
    if not pixels:
        return []
    ray_indices = view * ray_class.size + np.array(pixels)
    predictions = _predict_waveforms(reconstruction.trainer, ray_indices)

    plots, windows = [], observations.windows
    for pixel, predicted in zip(pixels, predictions, strict=True):
        row, column = divmod(pixel, ray_class.shape[1])
        index = view, row, column
        valid_mask = windows.exposure[index] > 0
        if not valid_mask.any():
            continue
        bins = (windows.start_bins[index][:, None] + np.arange(len(predicted) // 2)).ravel()
        bin_offsets = bins - observations.echoes.position[index][0]
        ranges = anchors[pixel, 0] + bin_offsets * observations.bin_metres
        segment_starts = np.flatnonzero(np.diff(bins[valid_mask]) > 1) + 1
        segments = np.split(np.flatnonzero(valid_mask), segment_starts)
        photons = windows.photons[index]
        series = [
            _Series(ranges[segment], np.sqrt(photons * counts[segment].astype(float)), colour)
            for counts, colour in ((windows.counts[index], BAR_COLOUR), (predicted, TEXT_COLOUR))
            for segment in segments
        ]
        plots.append((f"Row {row}, column {column}: root of counts (grey), field (black)", series))
    return plots


def _select_waveform_pixels(ray_class: Array, anchors: Array) -> list[int]:
    """Return flat pixel indices: two-return rays by echo separation, then single-return rays."""
    two_return = np.flatnonzero(ray_class == TWO_RETURNS)
    single_return = np.flatnonzero(ray_class == SHARED_SURFACE)
    two_return = two_return[np.argsort(np.diff(anchors[two_return])[:, 0])]
    single_return = single_return[np.argsort(anchors[single_return, 0])]
    pixels = [
        int(candidates[int(quantile * len(candidates))])
        for candidates, quantiles in (
            (two_return, (0.05, 0.2, 0.5, 0.9)),
            (single_return, (0.5, 0.1, 0.9, 0.3, 0.7)),
        )
        if len(candidates)
        for quantile in quantiles
    ]
    return pixels[:MAX_WAVEFORM_COUNT]


@torch.no_grad()
def _predict_waveforms(trainer: FieldTrainer, ray_indices: Array) -> Array:
    """Return the counts that the field predicts in the echo windows of the rays `ray_indices`."""
    kernels = trainer.kernels
    pixel_jitter = torch.zeros(len(ray_indices), 2, device=kernels.device)
    batch = trainer.sampler.create_batch(
        torch.from_numpy(ray_indices).to(kernels.device), pixel_jitter
    )
    sample_offsets = batch.ray_attributes.new_full((len(ray_indices),), 0.5)
    max_ranges = torch.full_like(sample_offsets, torch.inf)
    samples = kernels.march_rays(
        trainer.occupancy, batch.origins, batch.directions, sample_offsets, max_ranges
    )
    field_outputs = trainer.field(samples.points, kernels.encode_points, kernels.evaluate_heads)
    return predict_counts(field_outputs, samples, batch, trainer.loss_config).cpu().numpy()


def _draw_plot(canvas: ImageDraw.ImageDraw, left: int, top: int, series: list[_Series]) -> None:
    min_range = min(item.ranges.min() for item in series)
    max_range = max(item.ranges.max() for item in series)
    max_value = max(max(item.values.max() for item in series), 1e-9)
    axis_y = top + PLOT_HEIGHT - 20
    for ranges, values, colour in series:
        x = left + (ranges - min_range) / max(max_range - min_range, 1e-9) * PANEL_WIDTH
        y = axis_y - values / max_value * (PLOT_HEIGHT - 22)
        points = list(zip(x.tolist(), y.tolist(), strict=True))
        if colour == BAR_COLOUR:
            bar_width = max(int(np.diff(x).min(initial=PANEL_WIDTH / 16) * 0.8), 1)
            for point in points:
                canvas.line([point, (point[0], axis_y)], colour, bar_width)
        else:
            canvas.line(points, colour, 2)
    canvas.line([(left, axis_y), (left + PANEL_WIDTH, axis_y)], TEXT_COLOUR)
    canvas.text((left, axis_y + 3), f"{min_range:.2f} m", TEXT_COLOUR)
    canvas.text((left + PANEL_WIDTH, axis_y + 3), f"{max_range:.2f} m", TEXT_COLOUR, anchor="ra")
