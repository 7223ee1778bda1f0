"""The bundled model matches its configuration and its model card."""

import numpy as np
import pytest

from models.js3c.serialisation.manifest import STARTER_DIRECTORY, WEIGHTS_FILENAME, read_manifest
from models.segmentation.segmenter import Segmenter
from models.training.config import build_config, read_settings
from tests.models.training.runs import parse_scores


def test_starter_matches_its_size_limit_config_and_model_card():
    manifest, config = (
        read_manifest(STARTER_DIRECTORY),
        build_config(read_settings(STARTER_DIRECTORY.with_suffix(".yaml"))),
    )
    assert (STARTER_DIRECTORY / WEIGHTS_FILENAME).stat().st_size < 12e6
    assert (manifest.architecture, manifest.scheme) == (config.recipe.architecture, config.scheme)
    assert manifest.notice == config.notice and "non-commercial" in manifest.notice
    assert (
        manifest.digest
        in (STARTER_DIRECTORY.parents[2] / "docs/reference/model-card.md").read_text()
    )


def test_starter_accuracy_on_sequence_08(kitti, run):
    default, without_intensity, half_beams = (
        parse_scores(run(f"evaluate {kitti} --model starter --json {flags}"))["segmentation"]
        for flags in ("", "--intensity-field none", "--beam-step 2")
    )
    assert default["accuracy"] >= 0.76 and default["miou_well_measured"] >= 0.57
    assert without_intensity["accuracy"] >= default["accuracy"] - 0.03
    assert half_beams["accuracy"] >= default["accuracy"] - 0.04


def test_starter_accuracy_does_not_depend_on_the_origin(kitti):
    points = np.fromfile(kitti / "sequences/08/velodyne/000000.bin", "<f4").reshape(-1, 4)
    truth = np.fromfile(kitti / "sequences/08/labels/000000.label", "<u4") & 0xFFFF
    segmenter = Segmenter(STARTER_DIRECTORY)
    ids = np.array([category.raw_ids[0] for category in segmenter.manifest.scheme.categories])
    original, translated = (
        (
            ids[segmenter.predict(points[:, :3] + np.array(translation), points[:, 3]).labels]
            == truth
        ).mean()
        for translation in ((0, 0, 0), (456_789.01, 5_432_109.87, 113.33))
    )
    assert translated == pytest.approx(original, abs=0.03)
