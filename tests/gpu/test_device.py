"""Segmentation and training on a CUDA device, which is emulated if there is no GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from models.clouds.class_schemes import SEMANTIC_KITTI
from models.datasets.label_space import LabelSpace
from models.js3c.architecture import Architecture
from models.runtime.options import RuntimeOptions
from models.segmentation.segmenter import Segmenter
from models.sparse.registry import create_training_engine
from models.training.data.batch import CompletionCrop, Sample, TeacherView, collate_samples
from models.training.model import TrainingModel
from models.training.recipe import Recipe
from models.training.trainer import Trainer
from tests.gpu.support.layers import make_slab
from tests.gpu.support.small_model import make_request, make_small_model

pytest.importorskip("triton")

from tests.gpu.support.fake_cuda import count_cuda_operations, emulate_cuda

INVALID_OPERATIONS = {
    "mixed devices": lambda x: x + torch.ones(3),
    "numpy": lambda x: (x * 2)[1:].numpy(),
    "indices on the GPU": lambda x: torch.ones(3)[x.long()],
    "numpy on a gradient": lambda x: torch.autograd.grad(x.requires_grad_().sum(), x)[0].numpy(),
}


@pytest.mark.parametrize("name", INVALID_OPERATIONS)
def test_emulation_rejects_the_same_operations_as_a_gpu(name):
    with emulate_cuda():
        x = torch.ones(3).to("cuda")
        with pytest.raises((RuntimeError, TypeError), match=r"(?i)[cg]pu"):
            INVALID_OPERATIONS[name](x)


@pytest.fixture(scope="module")
def segmenter():
    with emulate_cuda():
        return Segmenter(
            make_small_model(), RuntimeOptions(precision="fp32"), use_cuda_graphs=False
        )


def test_segmentation_on_the_device_matches_the_cpu(segmenter):
    assert (segmenter.engine.name, segmenter.engine.device.type) == ("triton", "cuda")
    requests = [
        make_request(300, 3),
        make_request(1, seed=1),
        make_request(200, 2, seed=2, intensity=False),
        make_request(50),
    ]
    references = Segmenter(make_small_model(), RuntimeOptions("torch", device="cpu")).predict_batch(
        requests
    )
    with emulate_cuda():
        predictions = segmenter.predict_batch(requests)
    for actual, expected in zip(predictions, references, strict=True):
        np.testing.assert_allclose(actual.logits, expected.logits, rtol=0, atol=1e-4)


def test_more_votes_add_no_synchronisations_and_few_launches(segmenter):
    def count_operations(votes):
        requests = [make_request(20, votes)]
        if torch.cuda.is_available():
            segmenter.predict_batch(requests)  # Exclude one-time initialisation from the trace.
        with count_cuda_operations() as counts:
            segmenter.predict_batch(requests)
        return counts

    two_votes, ten_votes = count_operations(2), count_operations(10)
    assert two_votes.launches.total() > 0
    assert ten_votes.synchronisations.total() == two_votes.synchronisations.total() > 0
    if not torch.cuda.is_available():  # The emulation counts at most one for each operator.
        assert ten_votes.synchronisations.total() <= 16
    # Each of the 8 additional votes transforms the points and accumulates their logits.
    assert ten_votes.launches.total() - two_votes.launches.total() <= 8 * 16


def test_joint_training_steps_and_resumes_on_the_device():
    architecture = Architecture(widths=(16, 16), encoder_depths=(0, 2), decoder_depths=(1,))
    recipe = Recipe(architecture, completion=True, pseudo_label_threshold=0)
    label_space = LabelSpace(SEMANTIC_KITTI, class_sets=((14, 15),))
    labels, grid_indices = torch.arange(200) % 20, (make_slab(200, side=15).T + 8).long()
    crop = CompletionCrop(
        (0, 0), torch.arange(200), grid_indices, torch.ones(16, 16, 32, dtype=torch.int16)
    )
    unlabelled = Sample(make_slab(30), None, torch.full((30,), -1))
    view = TeacherView(unlabelled, torch.arange(30), torch.arange(30))
    batch = collate_samples(
        [
            replace(unlabelled, teacher_view=view),
            Sample(make_slab(200), torch.rand(200), labels, crop),
        ]
    )

    def train_two_steps(runtime):
        torch.manual_seed(0)
        engine = create_training_engine(runtime)
        trainer, resumed_trainer = (
            Trainer(TrainingModel(recipe, label_space), engine) for _ in range(2)
        )
        losses = trainer.run_step([batch])
        resumed_trainer.load_state_dict(
            {name: tensor.cpu() for name, tensor in trainer.state_dict().items()}, 1
        )
        return torch.stack([losses, resumed_trainer.run_step([batch])]).cpu()

    expected = train_two_steps(RuntimeOptions("torch", "fp32", "cpu"))
    with emulate_cuda():
        actual = train_two_steps(RuntimeOptions("triton", "fp32", "cuda"))
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=0)
