"""Reading training checkpoints and the JS3C-Net authors' state dicts."""

import os
from dataclasses import replace

import pytest
import torch

from models.errors import ModelError
from models.js3c.serialisation.checkpoint import load_checkpoint, save_checkpoint
from models.js3c.serialisation.export import export_model, read_checkpoint
from models.js3c.serialisation.model_directory import load_model
from tests.models.js3c.random_checkpoint import make_random_checkpoint


def make_upstream_state():
    """Return an upstream state dict with two levels, no residual blocks and no embedding."""
    torch.manual_seed(0)
    unet = "sparseModel.2"
    shapes = {"sparseModel.1.weight": (27, 1, 1, 16), "linear.weight": (19, 16), "linear.bias": 19}
    norm_widths = {"sparseModel.3": 16}
    for norm, conv, shape in [
        ("0.0", "0.1", (27, 1, 16, 16)),
        ("1.1.0", "1.1.1", (8, 1, 16, 32)),
        ("1.1.2.0.0", "1.1.2.0.1", (27, 1, 32, 32)),
        ("1.1.3", "1.1.4", (8, 1, 32, 16)),
        ("3.0", "3.1", (27, 1, 32, 16)),
    ]:
        norm_widths[f"{unet}.{norm}"], shapes[f"{unet}.{conv}.weight"] = shape[2], shape
    for norm, width in norm_widths.items():
        for parameter in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"{norm}.{parameter}"] = width
    state = {f"seg_head.{name}": torch.rand(shape) for name, shape in shapes.items()}
    return state | {"seg_sigma": torch.ones(1), "complet_head.upsample.0.bias": torch.ones(160)}


def test_upstream_architecture_is_inferred_from_the_keys(tmp_path):
    state = make_upstream_state()
    torch.save(state, tmp_path / "model.pth")
    export_model(read_checkpoint(tmp_path / "model.pth", voxel_size=0.1), tmp_path / "model")
    manifest, network = load_model(tmp_path / "model")
    architecture = manifest.architecture
    assert (architecture.voxels_per_metre, architecture.widths) == (10, (16, 32))
    assert not architecture.residual and not architecture.embedding
    assert torch.equal(network.ups[0].weight, state["seg_head.sparseModel.2.1.1.4.weight"][:, 0])


@pytest.mark.parametrize(
    ("modify_state", "message"),
    [
        (lambda state: state.pop("seg_head.linear.bias"), "seg_head.linear.bias is missing"),
        (lambda state: state.update(extra=torch.ones(1)), "extra is unexpected"),
        (lambda state: state.update({"seg_head.linear.bias": torch.ones(11)}), r"shape \(11,\)"),
        (lambda state: state["seg_head.linear.bias"].fill_(torch.nan), "NaN"),
        (lambda state: state.update({"seg_head.linear.weight": torch.ones(11, 16)}), "--classes"),
        (lambda state: state.update(epoch=3), "not a state dict"),
        (lambda state: state.clear(), "not a JS3C-Net checkpoint"),
    ],
)
def test_invalid_upstream_state_is_rejected_without_output(tmp_path, modify_state, message):
    state = make_upstream_state()
    modify_state(state)
    torch.save(state, tmp_path / "model.pth")
    with pytest.raises(ModelError, match=message):
        export_model(read_checkpoint(tmp_path / "model.pth"), tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_pickled_code_is_not_run(tmp_path):
    class CreatesDirectoryOnLoad:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    torch.save({"weight": CreatesDirectoryOnLoad()}, tmp_path / "model.pth")
    with pytest.raises(ModelError, match="pickled code"):
        read_checkpoint(tmp_path / "model.pth")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("filename", ["model.pth", "model.safetensors"])
@pytest.mark.parametrize("size_fraction", [0, 0.01, 0.5])
def test_truncated_checkpoint_is_rejected(tmp_path, filename, size_fraction):
    torch.save(make_upstream_state(), tmp_path / "model.pth")
    save_checkpoint(tmp_path / "model.safetensors", make_random_checkpoint())
    path = tmp_path / filename
    os.truncate(path, int(path.stat().st_size * size_fraction))
    with pytest.raises(ModelError, match="is corrupt"):
        read_checkpoint(path)


def test_checkpoint_round_trips_and_a_run_directory_exports_the_best(tmp_path):
    best = replace(
        make_random_checkpoint(1), training_state={"step": torch.ones(2)}, progress='{"step": 2}'
    )
    save_checkpoint(tmp_path / "run/best.safetensors", best)
    save_checkpoint(tmp_path / "run/last.safetensors", make_random_checkpoint(2))
    loaded = load_checkpoint(tmp_path / "run/best.safetensors")
    assert (loaded.manifest, loaded.progress) == (best.manifest, best.progress)
    torch.testing.assert_close(loaded.training_state, best.training_state)
    export_model(read_checkpoint(tmp_path / "run"), tmp_path / "model")
    _, network = load_model(tmp_path / "model")
    torch.testing.assert_close(network.state_dict(), best.segmentation_state)
