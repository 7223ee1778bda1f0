"""The `echosweep compare` command."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from models.runtime.options import RuntimeOptions
from service.cli import options as flags
from service.cli.progress import show_progress

ResultPath = Annotated[
    Path, Argument(metavar="RESULT", help="The output directory of reconstruct, or its depth.npz.")
]
CleanPath = Annotated[
    Path, Argument(metavar="CLEAN", help="A capture from the same poses without the screen.")
]
MaskPath = Annotated[
    Path | None,
    Option("--mask", help="An extra region to score, as a (views, rows, columns) mask of CLEAN."),
]


def compare_result(
    result_path: ResultPath,
    clean_path: CleanPath,
    mask_path: MaskPath = None,
    as_json: flags.JsonOutput = False,
    engine: flags.ReconstructionEngine = "auto",
    device: flags.Device = "auto",
    threads: flags.Threads = None,
) -> None:
    """Score a hidden scene against a capture without the screen: L1, Chamfer distance and F1."""
    from models.spl.evaluation.compare import compare_reconstruction

    runtime = RuntimeOptions(engine, device=device, threads=threads)
    with show_progress("detecting reference echoes") as bar:
        comparison = compare_reconstruction(
            result_path, clean_path, mask_path, runtime, report_progress=bar.update
        )
    if as_json:
        echo(json.dumps(asdict(comparison), indent=1))
        return
    echo(f"{'views':<9}{'region':<14}{'pixels':>9}{'coverage':>10}{'L1 m':>8}{'CD m':>8}{'F1':>7}")
    for view_group, regions in comparison.scores.items():
        for region, scores in regions.items():
            chamfer_distance = "-" if scores.cd is None else f"{scores.cd:.3f}"
            echo(
                f"{view_group:<9}{region:<14}{scores.pixels:>9,}{scores.coverage:>10.3f}"
                f"{scores.l1:>8.3f}{chamfer_distance:>8}{scores.f1:>7.3f}"
            )
    echo(f"The F1 threshold is {comparison.threshold_metres:.3f} m (two bins).")
    for warning in comparison.warnings:
        echo(f"warning: {warning}", err=True)
