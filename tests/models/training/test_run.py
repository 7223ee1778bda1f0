"""Training runs in the test process."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from models.errors import EngineError, InputError, ModelError
from models.js3c.architecture import Architecture
from models.js3c.serialisation.export import export_model, read_checkpoint
from models.js3c.serialisation.model_directory import load_model
from models.runtime.options import RuntimeOptions
from models.segmentation.segmenter import Segmenter
from models.sparse.backends.cpu.engine import CpuEngine
from models.training.resume import BEST_CHECKPOINT, LAST_CHECKPOINT
from models.training.run import TrainingRequest, TrainingRun
from tests.models.training.runs import (
    CUSTOM_CLASSES,
    TINY_SETTINGS,
    create_run,
    finish_run,
    load_batch,
    parse_scores,
    read_progress,
)

VERSION_1 = Path(__file__).parent / "version1"
SINGLE_STEP_SETTINGS = {
    "steps": 1,
    "batch": 1,
    "sector_deg": 40,
    "completion_crop": 16,
    "loaders": 0,
}


def test_joint_training_lowers_both_losses_and_export_drops_completion(
    dataset, voxel_root, tmp_path
):
    settings = {"completion": True, "steps": 30, "learning_rate": 0.01, "validate_every": 10}
    training_run = create_run(dataset, tmp_path / "run", voxel_root=voxel_root, **settings)

    @torch.no_grad()
    def compute_losses():
        model = copy.deepcopy(training_run.trainer.model)
        return sum(
            model(training_run.trainer.engine, load_batch(training_run, 1000 + n))[1]
            for n in range(8)
        )

    initial_losses = compute_losses()
    finish_run(training_run)
    assert (compute_losses() < 0.9 * initial_losses).all()

    curves = EventAccumulator(str(tmp_path / "run/curves")).Reload()
    assert [event.step for event in curves.Scalars("loss/completion")] == list(range(1, 31))
    scores = {event.step: event.value for event in curves.Scalars("validation/miou")}
    assert list(scores) == [10, 20, 30]
    assert read_progress(tmp_path / "run", BEST_CHECKPOINT).step == max(scores, key=scores.get)

    export_model(read_checkpoint(tmp_path / "run"), tmp_path / "model", compact=True)
    assert not any("completion" in name for name in load_model(tmp_path / "model")[1].state_dict())


@pytest.mark.parametrize("preset", ["paper", "paper-poss"])
def test_paper_presets_run_one_step(preset, dataset, voxel_root, tmp_path):
    settings = {"preset": preset, "classes": "semantickitti", "val": "none"}
    training_run = create_run(
        dataset, tmp_path, voxel_root=voxel_root, base=SINGLE_STEP_SETTINGS, **settings
    )
    (report,) = finish_run(training_run)
    assert np.isfinite(list(report.losses.values())).all()
    assert all(weight.grad is not None for weight in training_run.trainer.model.parameters())
    if preset == "paper":
        assert training_run.manifest.architecture == Architecture()
        branches = training_run.trainer.model.segmentation, training_run.trainer.model.completion
        assert [sum(p.numel() for p in branch.parameters()) for branch in branches] == [
            4334099,
            509676,
        ]


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_validation_scores_the_weights_of_its_own_step(precision, dataset, tmp_path, run):
    settings = TINY_SETTINGS | {"steps": 12, "validate_every": 4, "learning_rate": 0.02}
    reports = finish_run(
        TrainingRun(TrainingRequest([dataset], tmp_path, settings), CpuEngine(precision))
    )
    command = (
        f"evaluate {dataset} --model {LAST_CHECKPOINT} --engine cpu --precision {precision} --json"
    )
    scores = parse_scores(run(command))["segmentation"]
    assert reports[-1].scores["accuracy"] == pytest.approx(scores["accuracy"], abs=0.003)


def test_mixed_precision_matches_full_precision(dataset, voxel_root, tmp_path):
    try:
        engines = CpuEngine("fp32"), CpuEngine("bf16")
    except EngineError:
        pytest.skip("this processor has no bf16")
    request = TrainingRequest(
        [dataset], tmp_path, TINY_SETTINGS | {"completion": True}, None, voxel_root
    )
    losses = []
    for engine in engines:
        training_run = TrainingRun(request, engine)
        losses.append(
            torch.stack(
                [training_run.trainer.run_step([load_batch(training_run, n)]) for n in range(3)]
            )
        )
    torch.testing.assert_close(*losses, rtol=0.03, atol=0)


def test_fine_tuning_copies_the_parent_weights_and_matching_classifier_rows(dataset, tmp_path):
    finish_run(create_run(dataset, tmp_path / "first", notice="Only for research."))
    parent = export_model(read_checkpoint(tmp_path / "first"), tmp_path / "parent", compact=True)
    custom_settings = {"classes": CUSTOM_CLASSES, "ignore": [30], "notice": "Ours too.", "steps": 2}
    training_run = create_run(
        dataset, tmp_path / "second", tmp_path / "parent", base=custom_settings
    )

    parent_state = load_model(tmp_path / "parent")[1].state_dict()
    for name, tensor in training_run.trainer.model.segmentation.state_dict().items():
        if name.startswith("classifier"):
            assert len(tensor) == 4 and torch.equal(
                tensor[3], parent_state[name][0]
            )  # The class "car".
        else:
            assert torch.equal(tensor, parent_state[name])
    finish_run(training_run)
    shutil.rmtree(tmp_path / "parent")
    finish_run(create_run(dataset, tmp_path / "second", base={"steps": 3}))
    child = export_model(
        read_checkpoint(tmp_path / "second" / LAST_CHECKPOINT), tmp_path / "child", compact=True
    )
    assert (child.parent, child.notice) == (parent.digest, "Only for research.\nOurs too.")
    assert child.scheme.names == list(CUSTOM_CLASSES)
    with pytest.raises(ModelError, match="parent's architecture"):
        create_run(
            dataset, tmp_path / "third", tmp_path / "child", **{"architecture.residual": False}
        )


def test_resuming_with_different_settings_is_rejected(dataset, tmp_path):
    finish_run(create_run(dataset, tmp_path))
    with pytest.raises(InputError, match="differs in learning_rate"):
        create_run(dataset, tmp_path, learning_rate=0.5)
    with pytest.raises(InputError, match="the training scans"):
        create_run(dataset, tmp_path, val="00")
    assert [report.step for report in finish_run(create_run(dataset, tmp_path, steps=6))] == [5, 6]


@pytest.mark.parametrize("sequence", ["00", "01"])
@pytest.mark.parametrize(
    ("corrupt_labels", "message"),
    [
        (lambda labels: np.append(labels[1:], 7), "do not list: 7"),
        (lambda labels: labels[1:], "one uint32 per point"),
    ],
)
def test_invalid_labels_are_rejected_before_the_first_step(
    corrupt_labels, message, sequence, dataset, tmp_path
):
    data = shutil.copytree(dataset, tmp_path / "data")
    path = data / f"sequences/{sequence}/labels/000002.label"
    corrupt_labels(np.fromfile(path, "<u4")).astype("<u4").tofile(path)
    with pytest.raises(InputError, match=f"000002.label.*{message}"):
        create_run(data, tmp_path / "run")


def test_completion_without_targets_is_rejected(dataset, tmp_path):
    with pytest.raises(InputError, match="echosweep voxelize"):
        create_run(dataset, tmp_path, completion=True)
    assert not create_run(dataset, tmp_path, completion=None).trainer.recipe.completion


def test_a_version_1_checkpoint_exports_evaluates_and_resumes(tmp_path, run):
    """The files represent users' stored checkpoints, so they must never be regenerated."""
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    run("export run -o model --compact")
    points = np.fromfile(tmp_path / "data/velodyne/000000.bin", "<f4").reshape(-1, 4)
    segmenter = Segmenter(tmp_path / "model", RuntimeOptions(precision="fp32", device="cpu"))
    logits = segmenter.predict(points[:, :3], points[:, 3], logits=True).logits
    np.testing.assert_allclose(logits, np.load(tmp_path / "logits.npy"), atol=5e-3)
    assert segmenter.manifest.scheme.names == list(CUSTOM_CLASSES)
    assert parse_scores(run("evaluate data --model run --split train --json"))["scans"] == 1

    (report,) = finish_run(create_run(tmp_path / "data", tmp_path / "run", base={"steps": 21}))
    assert report.step == 21
