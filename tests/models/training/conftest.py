import pytest

from models.clouds.options import SensorOptions
from models.datasets.completion.targets import TargetPlan
from models.datasets.semantic_kitti import find_frames, group_by_sequence
from models.datasets.synthetic.street import simulate_drive
from models.datasets.synthetic.writer import write_sequence
from models.runtime.threads import configure_threads
from tests.models.clouds.conftest import run  # noqa: F401


@pytest.fixture(autouse=True)
def single_thread():
    """Use the thread count of the tests' subprocesses, so that sums have the same order."""
    configure_threads(1)
    yield
    configure_threads()


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """Two sequences of three 16-beam sweeps. Tests must not modify them."""
    root = tmp_path_factory.mktemp("dataset")
    for seed in range(2):
        write_sequence(root / f"sequences/{seed:02d}", simulate_drive(3, seed, 16, 360, step=4))
    return root


@pytest.fixture(scope="session")
def voxel_root(dataset, tmp_path_factory):
    """A separate tree with the voxel files of the first frame of each sequence."""
    root = tmp_path_factory.mktemp("voxels")
    for frames in group_by_sequence(find_frames([dataset], root)):
        list(TargetPlan.from_frames(frames, 5, False).write_targets(70, SensorOptions()))
    return root
