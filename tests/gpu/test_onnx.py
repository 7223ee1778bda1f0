"""The onnx engine on the test device, and the loading of its CUDA provider."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from models.errors import EngineError
from models.runtime.options import RuntimeOptions
from models.segmentation.segmenter import Segmenter
from tests.gpu.support.small_model import make_request, make_small_model

pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from models.js3c.serialisation.onnx_export import build_onnx_graph  # noqa: E402
from models.sparse.backends.onnx.engine import OnnxEngine  # noqa: E402


def test_logits_match_the_reference(device):
    if (
        device.type == "cuda"
        and "CUDAExecutionProvider" not in onnxruntime.get_available_providers()
    ):
        pytest.skip("needs onnxruntime-gpu")
    requests = [make_request(300, votes=3), make_request(1), make_request(500)]
    predictions = Segmenter(make_small_model(), RuntimeOptions("onnx")).predict_batch(requests)
    references = Segmenter(make_small_model(), RuntimeOptions("torch", device="cpu")).predict_batch(
        requests
    )
    for actual, expected in zip(predictions, references, strict=True):
        np.testing.assert_allclose(actual.logits, expected.logits, rtol=0, atol=1e-3)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_provider_that_fails_to_load_raises_an_engine_error():
    graph = build_onnx_graph(make_small_model()[1].freeze_for_inference())
    absent_device = torch.device("cuda", torch.cuda.device_count())
    with pytest.raises(EngineError, match="CUDA provider did not load"):
        OnnxEngine("fp32", absent_device).load_graph(graph)


# Prints the libraries that the provider links to and that the engine has left unloaded.
LIST_UNLOADED_LIBRARIES = """
import contextlib, ctypes, os, sys
from models.errors import EngineError
from models.sparse.backends.onnx.engine import OnnxEngine

with contextlib.suppress(EngineError), contextlib.redirect_stdout(sys.stderr):
    OnnxEngine("fp32", "cuda:0").load_graph(b"not a graph")
for name in sys.argv[1:]:
    try:
        ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        print(name)
"""


def test_engine_loads_every_library_of_the_cuda_provider_except_the_driver():
    provider = Path(onnxruntime.__file__).parent / "capi/libonnxruntime_providers_cuda.so"
    if not provider.exists():
        pytest.skip("needs onnxruntime-gpu")
    lines = subprocess.check_output(["ldd", provider], text=True).splitlines()
    libraries = {line.split()[0] for line in lines if "=>" in line} - {"libcuda.so.1"}
    assert any(name.startswith("libcurand") for name in libraries)
    unresolved = [name for name in libraries if f"\t{name} => not found" in lines]
    command = [sys.executable, "-c", LIST_UNLOADED_LIBRARIES, *unresolved]
    assert subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2]) == ""
