"""Writing and validating model directories."""

import json
import resource
from dataclasses import replace

import numpy as np
import onnx
import pytest

from models.errors import ModelError
from models.js3c.serialisation.checkpoint import save_checkpoint
from models.js3c.serialisation.export import export_model
from models.js3c.serialisation.manifest import (
    GRAPH_FILENAME,
    MANIFEST_FILENAME,
    WEIGHTS_FILENAME,
    read_manifest,
)
from models.js3c.serialisation.model_directory import load_model
from models.runtime.options import RuntimeOptions
from models.segmentation.segmenter import Segmenter
from tests.models.js3c.random_checkpoint import make_random_checkpoint


def test_checkpoints_and_models_have_default_file_permissions(tmp_path):
    (tmp_path / "reference").touch()
    save_checkpoint(tmp_path / "last.safetensors", make_random_checkpoint())
    export_model(make_random_checkpoint(), tmp_path / "model")
    assert len({path.stat().st_mode for path in tmp_path.rglob("*") if path.is_file()}) == 1


def test_digest_depends_only_on_the_weights_and_settings(tmp_path):
    original = make_random_checkpoint()
    with_two_votes = replace(original, manifest=replace(original.manifest, votes=2))
    checkpoints = [original, original, make_random_checkpoint(1), with_two_votes]
    digests = [
        export_model(checkpoint, tmp_path / str(index)).digest
        for index, checkpoint in enumerate(checkpoints)
    ]
    assert digests[0] == digests[1] == read_manifest(tmp_path / "0").digest
    assert len(set(digests)) == 3


def test_wrong_weights_missing_weights_and_a_later_format_are_rejected(tmp_path):
    export_model(make_random_checkpoint(), tmp_path / "a")
    export_model(make_random_checkpoint(1), tmp_path / "b")
    (tmp_path / "b" / WEIGHTS_FILENAME).replace(tmp_path / "a" / WEIGHTS_FILENAME)
    with pytest.raises(ModelError, match="does not match"):
        load_model(tmp_path / "a")
    with pytest.raises(ModelError, match="lacks"):
        load_model(tmp_path / "b")
    (tmp_path / "a" / MANIFEST_FILENAME).write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ModelError, match="upgrade"):
        load_model(tmp_path / "a")


def test_export_does_not_overwrite_unrelated_files(tmp_path):
    (tmp_path / "notes.txt").write_text("unrelated")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(ModelError, match="not an exported model"):
            export_model(make_random_checkpoint(), path)
    assert (tmp_path / "notes.txt").read_text() == "unrelated"


def test_failed_export_preserves_the_previous_model(tmp_path):
    previous_manifest = export_model(make_random_checkpoint(), tmp_path)
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    max_file_size = max(path.stat().st_size for path in tmp_path.iterdir())
    # The file size limit simulates a full disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size - 1, original_limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            export_model(make_random_checkpoint(1), tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert load_model(tmp_path)[0] == previous_manifest
    export_model(make_random_checkpoint(1), tmp_path, compact=True)
    assert {path.name for path in tmp_path.iterdir()} == {MANIFEST_FILENAME, WEIGHTS_FILENAME}


@pytest.mark.parametrize("votes", ["4", 2.0, 0, 33])
def test_manifest_with_invalid_votes_is_rejected(tmp_path, votes):
    fields = json.loads(make_random_checkpoint().manifest.to_json())
    (tmp_path / MANIFEST_FILENAME).write_text(json.dumps(fields | {"votes": votes}))
    with pytest.raises(ModelError, match="votes must be"):
        read_manifest(tmp_path)


def test_onnx_graph_is_valid_and_uses_only_standard_operators(tmp_path):
    export_model(make_random_checkpoint(), tmp_path)
    model = onnx.load(tmp_path / GRAPH_FILENAME)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}


def test_compact_model_runs_on_the_onnx_engine(tmp_path):
    export_model(make_random_checkpoint(), tmp_path, compact=True)
    assert not (tmp_path / GRAPH_FILENAME).exists()
    xyz = np.random.default_rng(0).random((500, 3))
    actual, expected = (
        Segmenter(tmp_path, RuntimeOptions(engine, "fp32")).predict(xyz, None, logits=True).logits
        for engine in ("onnx", "torch")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)
