"""The overwrite rule, and the messages for a full disk and exhausted memory, of every command."""

import resource
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from models.clouds.class_schemes import SEMANTIC_KITTI
from models.errors import EchosweepError
from models.js3c.architecture import Architecture
from models.js3c.joint_network import CompletionConfig, JointNetwork
from models.js3c.serialisation.checkpoint import Checkpoint
from models.js3c.serialisation.completion_file import encode_completion_file
from models.js3c.serialisation.export import export_model
from models.js3c.serialisation.manifest import Manifest
from service.cli import main
from tests.contracts import samples

RUNTIME = " ".join(samples.RUNTIME_FLAGS)
SEGMENT_FLAGS = f"--model model {RUNTIME}"
SCREEN_FLAGS = "--size tiny --views 1 --rows 4 --columns 4"
# Each case is a command line and one of its output files. INPUT is replaced by 1 or 2.
CASES = {
    "segment": (f"segment scanINPUT.bin -o out/a.label {SEGMENT_FLAGS}", "out/a.label"),
    "segment directory": (f"segment logINPUT -o out {SEGMENT_FLAGS}", "out/a.json"),
    "complete": (f"complete nearINPUT.bin -o out/a.npz --model joint {RUNTIME}", "out/a.npz"),
    "convert": ("convert captureINPUT.npz -o out/a.npz --axes vhwb", "out/a.npz"),
    "convert hdf5": ("convert captureINPUT.npz -o out/a.h5 --axes vhwb", "out/a.h5"),
    "reconstruct": (
        "reconstruct captureINPUT.npz -o out --steps 1 --no-first-photon --engine torch",
        "out/hidden.ply",
    ),
    "render": ("render result --poses posesINPUT.txt -o out --engine torch", "out/depth.npz"),
    "export": ("export runINPUT -o out --compact", "out/head.json"),
    "evaluate": (
        f"evaluate dataINPUT --split all --predictions out {SEGMENT_FLAGS}",
        "out/sequences/00/predictions/000000.label",
    ),
    "simulate street": ("simulate street -o out/a.bin --beams 8 --seed INPUT", "out/a.bin"),
    "simulate street data set": (
        "simulate street -o out --beams 8 --sequences 1 --frames 1 --seed INPUT",
        "out/sequences/00/poses.txt",
    ),
    "simulate screen": (f"simulate screen -o out/a.npz {SCREEN_FLAGS} --seed INPUT", "out/a.npz"),
}
# These commands have no way to replace a foreign file without --overwrite: see the last two tests.
RESUMING_COMMANDS = {"train", "voxelize"}
READ_ONLY_COMMANDS = {"serve", "worker", "inspect", "compare"}
FOREIGN_CONTENT = b"a file of the user's"
each_case = pytest.mark.parametrize(("command", "output"), CASES.values(), ids=CASES)


@pytest.fixture(scope="module")
def joint_model(tmp_path_factory):
    """An untrained model with a completion branch."""
    directory, config = tmp_path_factory.mktemp("joint"), CompletionConfig(32, interaction=False)
    manifest = Manifest(Architecture(4, (16, 16)), SEMANTIC_KITTI)
    network = JointNetwork(manifest.architecture, len(SEMANTIC_KITTI.categories), config)
    checkpoint = Checkpoint(manifest, network.segmentation.state_dict())
    export_model(
        checkpoint, directory, True, encode_completion_file(config, network.state_dict(), True)
    )
    return directory


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch, joint_model):
    """Run in a directory with two different inputs of each type."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(samples.MODEL, "model")
    shutil.copytree(samples.VERSION_1 / "result", "result")
    Path("joint").symlink_to(joint_model)
    for index in (1, 2):
        write_file(f"poses{index}.txt", f"1 0 0 {index} 0 1 0 0 0 0 1 0".encode())
        scan = samples.SCAN.read_bytes()[16 * index :]
        for name in ("scan#.bin", "log#/a.bin", "data#/sequences/00/velodyne/000000.bin"):
            write_file(name.replace("#", str(index)), scan)
        points = np.frombuffer(scan, "<f4").reshape(-1, 4)
        points[np.abs(points[:, :2]).max(1) < 6].tofile(f"near{index}.bin")  # Few crops to run.
        shutil.copy(samples.CAPTURE, f"capture{index}.npz")
        shutil.copytree(samples.TRAINING_SAMPLE / "run", f"run{index}")


def write_file(name, content=FOREIGN_CONTENT):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def invoke_command(command, input_index=1):
    return CliRunner().invoke(main.create_app(), command.replace("INPUT", str(input_index)).split())


def assert_succeeds(command, input_index=1):
    result = invoke_command(command, input_index)
    assert result.exit_code == 0, (result.output, result.exception)


def assert_rejected(command, message, input_index=1):
    result = invoke_command(command, input_index)
    assert isinstance(result.exception, EchosweepError), (result.output, result.exception)
    assert message in result.output + str(result.exception)


def test_every_command_is_classified():
    commands = {*main.COMMANDS, *(f"simulate {name}" for name in main.SIMULATE_COMMANDS)}
    assert commands <= {*CASES, *RESUMING_COMMANDS, *READ_ONLY_COMMANDS}


@each_case
def test_foreign_file_is_replaced_only_with_overwrite(command, output):
    path = write_file(output)
    assert_rejected(command, "--overwrite")
    assert path.read_bytes() == FOREIGN_CONTENT

    path.chmod(0o444)
    assert_rejected(f"{command} --overwrite", f"{path.name} is read-only")
    assert path.read_bytes() == FOREIGN_CONTENT

    path.chmod(0o644)
    assert_succeeds(f"{command} --overwrite")
    content = path.read_bytes()
    assert content != FOREIGN_CONTENT
    assert_rejected(command, "from another input", input_index=2)
    assert path.read_bytes() == content
    assert_succeeds(command)

    path.write_bytes(FOREIGN_CONTENT)
    assert "was edited" in str((result := invoke_command(command)).exception) + result.output
    assert path.read_bytes() == FOREIGN_CONTENT


def test_single_file_is_replaced_after_change_of_settings():
    command, _ = CASES["segment"]
    assert_succeeds(command)
    assert_succeeds(f"{command} --votes 2")


def test_sensor_file_is_not_replaced_by_output():
    path = write_file("a.json", b'{"units": "m"}')
    assert_rejected(f"segment scan1.bin --sensor a.json -o a.json {SEGMENT_FLAGS}", "--overwrite")
    assert path.read_bytes() == b'{"units": "m"}'


def test_simulated_scan_is_labelled_in_its_own_directory():
    assert_succeeds("simulate street -o log/a.bin --beams 8")
    true_labels = Path("log/a.label").read_bytes()
    assert_rejected(f"segment log/a.bin -o log/a.label {SEGMENT_FLAGS}", "--overwrite")
    assert_succeeds(f"segment log -o log {SEGMENT_FLAGS}")
    assert Path("log/a.json").exists()
    assert Path("log/a.label").read_bytes() == true_labels


def test_simulated_sequences_are_not_mixed_into_another_data_set():
    write_file("out/sequences/08/velodyne/000000.bin")
    assert_rejected(CASES["simulate street data set"][0], "already holds a data set")


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"reconstruct"}))
def test_failed_write_names_file_and_leaves_no_partial_output(name):
    """A file size limit makes each write fail in the same way as a full disk."""
    command, _ = CASES[name]
    assert_succeeds(command)
    shutil.rmtree("out")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        result = invoke_command(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert isinstance(result.exception, OSError | EchosweepError), result.output
    assert "out/" in result.output + str(result.exception)
    assert [path for path in Path("out").rglob("*.*") if "ledger" not in path.name] == []


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: bytearray(2**60), "out of memory while processing scan1.bin"),
        (lambda: torch.empty(2**58), "out of memory while processing scan1.bin"),
        (lambda: write_file("scan1.bin/a"), "error: scan1.bin: File exists"),
    ],
)
def test_resource_error_exits_with_message(fail, message, monkeypatch):
    monkeypatch.setattr("models.clouds.io.reader.read_cloud_bytes", lambda *_: fail())
    monkeypatch.setattr(main, "tune_gc", lambda: None)
    monkeypatch.setattr(sys, "argv", ["echosweep", "segment", "scan1.bin", "-o", "a.json"])
    with pytest.raises(SystemExit, match=message):
        main.main()


@pytest.mark.parametrize("filename", ["last.safetensors", "best.safetensors"])
def test_train_keeps_foreign_checkpoint(filename):
    path = write_file(f"out/{filename}")
    shutil.copytree(samples.TRAINING_SAMPLE / "data", "data")
    assert_rejected(f"train data -o out --val none --steps 1 {RUNTIME}", filename)
    assert path.read_bytes() == FOREIGN_CONTENT


def test_voxelize_keeps_foreign_target():
    assert_succeeds("simulate street -o data --beams 8 --columns 64 --sequences 1 --frames 1")
    path = write_file("data/sequences/00/voxels/000000.label")
    invoke_command("voxelize data")
    assert path.read_bytes() == FOREIGN_CONTENT
