"""The `train` command in subprocesses."""

import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from models.training.loop import run_training
from models.training.resume import LAST_CHECKPOINT
from tests.models.training.runs import (
    CUSTOM_CLASSES,
    DETERMINISTIC_FLAGS,
    assert_same_state,
    create_run,
    finish_run,
    parse_scores,
    read_progress,
    write_config,
)
from tests.support.servers import Sandbox, find_free_ports, wait_until


def start_training(sandbox, dataset, directory, *flags, **settings):
    config = write_config(sandbox.directory, **settings)
    arguments = (
        "train",
        dataset,
        "-o",
        directory,
        "--config",
        config,
        *DETERMINISTIC_FLAGS,
        *flags,
    )
    return sandbox.start_echosweep(*map(str, arguments))


def test_custom_classes_are_trained_exported_and_served(dataset, tmp_path, run):
    with Sandbox(tmp_path) as sandbox:
        settings = {"classes": CUSTOM_CLASSES, "ignore": [30], "steps": 60, "learning_rate": 0.01}
        training = start_training(sandbox, dataset, tmp_path / "run", **settings)
        assert training.popen.wait() == 0, training.log.read_text()
        run("export run -o models/mine")
        server = sandbox.start_server(
            models=tmp_path / "models", default_model="mine"
        ).wait_until_ready()
        scan = (dataset / "sequences/01/velodyne/000000.bin").read_bytes()
        response = server.http.post("/segment?model=mine", content=scan).raise_for_status().json()

    assert response["classes"] == list(CUSTOM_CLASSES)
    raw_ids = np.fromfile(dataset / "sequences/01/labels/000000.label", "<u4") & 0xFFFF
    truth = np.select(
        [np.isin(raw_ids, CUSTOM_CLASSES[name]) for name in CUSTOM_CLASSES][:3], [0, 1, 2], 3
    )
    accuracy = (np.array(response["labels"]) == truth)[raw_ids != 30].mean()
    assert accuracy > 0.85 > np.bincount(truth).max() / len(truth) + 0.1
    scores = parse_scores(run(f"evaluate {dataset} --model models/mine --split 01:0-0 --json"))
    assert scores["segmentation"]["accuracy"] == pytest.approx(accuracy, abs=0.005)


def test_a_killed_run_resumes_to_the_same_weights(dataset, voxel_root, tmp_path):
    settings = {"steps": 30, "checkpoint_every": 2, "completion": True}
    with Sandbox(tmp_path) as sandbox:
        training = start_training(
            sandbox, dataset, tmp_path / "killed", "--voxels", voxel_root, **settings
        )
        training.wait_until((tmp_path / "killed" / LAST_CHECKPOINT).exists, "the first checkpoint")
        training.kill()
    assert 0 < read_progress(tmp_path / "killed").step < 30

    finish_run(create_run(dataset, tmp_path / "killed", voxel_root=voxel_root, base={}))
    finish_run(create_run(dataset, tmp_path / "uninterrupted", voxel_root=voxel_root, **settings))
    assert_same_state(tmp_path / "killed", tmp_path / "uninterrupted")


def test_ctrl_c_saves_the_current_step_and_loaders_do_not_affect_results(dataset, tmp_path):
    directory, settings = tmp_path / "stopped", {"steps": 5000, "validate_every": 5000}
    config = write_config(tmp_path, loaders=1, checkpoint_every=3, **settings)
    command = [
        sys.executable,
        "-m",
        "service.cli",
        "train",
        dataset,
        "-o",
        directory,
        *DETERMINISTIC_FLAGS,
    ]
    with subprocess.Popen(
        [*command, "--config", config],
        env=Sandbox(tmp_path).env,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as training:
        try:
            wait_until(
                lambda: (directory / LAST_CHECKPOINT).exists() or training.poll(), "a checkpoint"
            )
            os.killpg(training.pid, signal.SIGINT)
            stderr = training.communicate()[1]
        finally:
            training.kill()
    step = read_progress(directory).step
    assert training.returncode == 1
    assert stderr.endswith(f"stopped at step {step}: the same command resumes the run\n")

    reference = create_run(dataset, tmp_path / "reference", **settings)
    list(run_training(reference, lambda: reference.trainer.step == step))
    assert_same_state(directory, tmp_path / "reference")


def test_two_processes_match_one_that_accumulates(dataset, voxel_root, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    address = ["--master-addr", "127.0.0.1", "--master-port", str(find_free_ports(1)[0])]
    command = [
        "-m",
        "service.cli",
        "train",
        dataset,
        "-o",
        tmp_path / "two",
        "--voxels",
        voxel_root,
    ]
    result = subprocess.run(
        [
            *torchrun,
            *address,
            *command,
            "--config",
            write_config(tmp_path, completion=True),
            *DETERMINISTIC_FLAGS,
        ],
        env=Sandbox(tmp_path).env | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},  # loopback
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Trained for 4 steps") == 1

    single = create_run(
        dataset, tmp_path / "one", voxel_root=voxel_root, completion=True, accumulate=2
    )
    finish_run(single)
    assert_same_state(tmp_path / "two", tmp_path / "one", 1e-5)
    best = read_progress(tmp_path / "two").best
    assert best == pytest.approx(single.progress.best, abs=1e-3)
