"""The `echosweep simulate screen` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option, echo

from service.cli import options as flags
from service.cli.batch.journal import Provenance
from service.cli.overwrite import protect_outputs
from service.cli.progress import show_progress

OutputPath = Annotated[
    Path, Option("--out", "-o", help="A directory, or the capture's path (.npz or .h5).")
]
Preset = Annotated[
    Literal["tiny", "small", "half", "full"],
    Option(
        "--size",
        help="A size preset, from 3 views of 24 × 32 × 128 bins to 10 views of 192 × 256 × 672.",
    ),
]
ScreenType = Annotated[
    Literal["mesh", "net", "curtain", "none"],
    Option("--screen", help="The screen's material. curtain has the lowest transmittance."),
]
Seed = Annotated[int, Option("--seed", help="The random seed of the scene layout and the noise.")]
PowerScale = Annotated[float, Option("--light", help="A scale factor for the laser power.")]
Views = Annotated[
    int | None, Option("--views", help="The number of captured views. Default: from --size.")
]
Queries = Annotated[
    int | None, Option("--queries", help="The number of query poses, which have no histograms.")
]
Rows = Annotated[int | None, Option("--rows", help="The image height in pixels.")]
Columns = Annotated[int | None, Option("--columns", help="The image width in pixels.")]
Bins = Annotated[
    int | None, Option("--bins", help="The number of 750 ps bins. The scene spans about 100.")
]


def simulate_screen_capture(
    output_path: OutputPath,
    preset: Preset = "small",
    screen: ScreenType = "net",
    seed: Seed = 0,
    power_scale: PowerScale = 1.0,
    views: Views = None,
    queries: Queries = None,
    rows: Rows = None,
    columns: Columns = None,
    bins: Bins = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """Simulate a single-photon capture through a screen, one without it, and the ground truth."""
    from models.spl.simulate.screen import SimulationConfig, resolve_output_paths, write_simulation

    sizes = {"views": views, "queries": queries, "rows": rows, "columns": columns, "bins": bins}
    overrides = {name: value for name, value in sizes.items() if value is not None}
    config = SimulationConfig.from_preset(
        preset, screen=screen, seed=seed, light=power_scale, **overrides
    )
    paths = resolve_output_paths(output_path)
    provenance = Provenance.from_inputs("simulate screen", config)
    with (
        protect_outputs([paths.capture, paths.clean, paths.truth], provenance, overwrite),
        show_progress("simulating") as bar,
    ):
        write_simulation(output_path, config, bar.update)
    shape = f"{config.rows} × {config.columns} × {config.bins}"
    echo(f"{paths.capture}: {config.views} views of {shape} bins")
    echo(f"{paths.clean}: the same poses without the screen")
    echo(f"{paths.truth}: the ground-truth ranges")
