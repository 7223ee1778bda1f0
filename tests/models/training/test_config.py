"""Parsing and validation of training settings."""

from pathlib import Path

import pytest

from models.errors import InputError
from models.training.config import build_config, flatten_recipe, read_settings
from models.training.recipe import PRESETS

CONFIG = """\
classes:
  ground: [40, 48]
  Bäume: {ids: 70, colour: [0, 200, 0], asprs: 5}
ignore: [99]
val: 08
learning_rate: 1e-3
augmentation:
  mix: 0
"""


def read_config(tmp_path, data, *assignments):
    (tmp_path / "config.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return build_config(read_settings(tmp_path / "config.yaml", assignments))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "  # note\n\n"])
def test_config_parsing_is_independent_of_encoding_and_line_endings(encoding, ending, tmp_path):
    config = read_config(
        tmp_path, CONFIG.replace("\n", ending).encode(encoding), "augmentation.thin=1"
    )
    assert config.scheme.names == ["ground", "Bäume"]
    trees = config.scheme.categories[1]
    assert (trees.raw_ids, trees.colour, trees.asprs) == ((70,), (0, 200, 0), 5)
    assert (config.scheme.ignored_ids, config.val, config.notice) == ((0, 99), "08", "")
    assert config.recipe.learning_rate == 0.001
    assert (config.recipe.augmentation.mix, config.recipe.augmentation.thin) == (0, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stepz: 5", "did you mean steps"),
        ("steps: 1.5", "an integer"),
        ("steps: 0", "from 1"),
        ("steps: 5\nsteps: 6", "duplicate key"),
        ("learning_rate: 0,001", "a number"),
        ("learning_rate: .nan", "from 0 to 1"),
        ("optimiser: sgd", "one of muon"),
        ("preset: fast", "preset must be one of"),
        ("- steps", "must contain a mapping"),
        ("classes: {a: 1, b: 1}", r"\[1\] are listed twice"),
        ("classes: {a: 1, b: 010}", "must be integers"),
        ("classes: {a: 1, b: 70000}", "0 to 65535"),
        ("classes: {1: a, 2: b}", "not a printable string"),
        ("classes: [a, b]", "entries such as"),
        ("ignore: [10]", "listed twice"),
        ("architecture: {widths: [16, 20]}", "multiples of 16"),
        ("architecture: {features: [colour]}", "must be one of"),
        ("a: [", "not valid YAML"),
    ],
)
def test_an_invalid_config_reports_the_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_config(tmp_path, text)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_stored_recipe_round_trips(preset):
    assert build_config(flatten_recipe(PRESETS[preset])).recipe == PRESETS[preset]


def test_steps_on_the_command_line_override_epochs_in_the_file(tmp_path):
    recipe = read_config(tmp_path, "epochs: 3", "steps=7").recipe
    assert (recipe.steps, recipe.epochs) == (7, 0)


def test_every_setting_is_documented():
    page = (Path(__file__).parents[3] / "docs/reference/training-settings.md").read_text()
    names = [name.rpartition(".")[2] for name in flatten_recipe(PRESETS["default"])]
    assert [name for name in names if f"`{name}`" not in page] == []
