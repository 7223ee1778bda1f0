import subprocess
import sys

import pytest

from models.clouds.options import SensorOptions
from models.errors import InputError
from models.segmentation.options import OPTION_HELP, SegmentOptions
from service.cli.options import read_sensor

FULL_QUERY = {
    "format": "BIN",
    "model": "mine@0123",
    "votes": "3",
    "output": "npz",
    "logits": "true",
    "columns": "x, y, z, intensity:u1",
    "intensity_field": "intensity",
    "intensity_scale": "255",
    "units": "mm",
    "up": "-y",
    "ego_box": "-2,-1,-2,2,1,0.5",
}


def test_options_round_trip_through_query():
    options = SegmentOptions.from_query(FULL_QUERY)
    assert (options.format, options.votes, options.sensor.up) == ("bin", 3, (0, -1, 0))
    assert SegmentOptions.from_query(options.to_query()) == options
    assert set(options.to_query()) == set(OPTION_HELP)


@pytest.mark.parametrize(
    "query",
    [
        "votes=0",
        "votes=33",
        "votes=two",
        "format=obj",
        "output=obj",
        "logits=true",
        "columns=2",
        "columns=x,y,i",
        "columns=x,y,z:f3",
        "intensity_scale=0",
        "intensity_scale=nan",
        "units=yards",
        "up=0,0,0",
        "ego_box=1,2,3",
        "ego_box=-2,2,-1,1,-2,0",
        "vots=2",
    ],
)
def test_invalid_option_error_names_option(query):
    name, value = query.split("=")
    with pytest.raises(InputError, match=name):
        SegmentOptions.from_query({name: value})


def test_flags_override_sensor_file(tmp_path):
    path = tmp_path / "roof.yaml"
    path.write_text("columns: 5\nunits: mm\nego_box: [-2, -1, -2, 2, 1, 0]\n")
    assert read_sensor(path, units="cm", up=None) == SensorOptions(
        columns=("x", "y", "z", "intensity", "column5"), units="cm", ego_box=(-2, -1, -2, 2, 1, 0)
    )
    path.with_suffix(".json").write_text('\ufeff{\r\n\t"units": "mm"\r\n}')
    assert SensorOptions.from_file(path.with_suffix(".json")) == SensorOptions(units="mm")
    path.write_text('{"unit": "mm"}')
    with pytest.raises(InputError, match=r"roof\.yaml.*unknown option 'unit'"):
        SensorOptions.from_file(path)


def test_options_module_does_not_import_numpy():
    code = "import sys, models.clouds.options; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
