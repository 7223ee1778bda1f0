from tests.models.training.conftest import dataset, run, single_thread, voxel_root  # noqa: F401
