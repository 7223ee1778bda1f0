"""The `onnx` engine, which runs a model's exported graph in ONNX Runtime."""

from collections.abc import Callable, Sequence

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from models.errors import EngineError
from models.sparse.backends.cpu.kernel_map import PairLists, build_pair_plan
from models.sparse.backends.onnx.graph_builder import name_kernel_maps
from models.sparse.engine import Affine, Engine, Plan
from models.sparse.neighbour_tables import NeighbourTable, build_table_plan
from models.sparse.voxel_keys import KeyLayout

_NUMPY_DTYPES = {torch.float32: np.float32, torch.int32: np.int32}


class OnnxEngine(Engine[NeighbourTable]):
    """Builds the plan outside ONNX Runtime, and runs the complete network as one graph."""

    name = "onnx"

    def __init__(self, precision: str = "auto", device: torch.device | str = "cpu") -> None:
        if precision not in ("auto", "fp32"):
            raise EngineError(f"the onnx engine does not support precision {precision}: use fp32")
        super().__init__("fp32", device)
        self.max_batch_points = 2_000_000 if self.device.type == "cuda" else 0

    def build_plan(self, keys: Tensor, layout: KeyLayout, depth: int) -> Plan[NeighbourTable]:
        if not keys.is_cpu:
            return build_table_plan(keys, layout, depth)
        # On a CPU, the cpu engine's linear merges are much faster than binary searches.
        plan = build_pair_plan(keys.numpy(), layout, depth)
        return Plan(
            plan.point_to_voxel,
            plan.voxel_counts,
            list(map(_convert_to_table, plan.submanifold)),
            list(map(_convert_to_table, plan.downsample)),
            list(map(_convert_to_table, plan.upsample)),
        )

    def convolve(
        self,
        inputs: Sequence[Tensor],
        weight: Tensor,
        kernel_map: NeighbourTable | None,
        norm: Affine | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        raise EngineError("the onnx engine only runs exported models: train with another engine")

    def load_graph(self, graph: bytes) -> Callable[[Tensor, Plan[NeighbourTable]], Tensor]:
        """Return a function that maps voxel features and their plan to logits with `graph`."""
        session = self._create_session(graph)
        (output,) = session.get_outputs()
        device = self.device.type, self.device.index or 0

        def compute_logits(features: Tensor, plan: Plan[NeighbourTable]) -> Tensor:
            tables = {name: table.input_rows for name, table in name_kernel_maps(plan).items()}
            logits = features.new_empty(len(features), output.shape[1])
            tensors = {"features": features, **tables, output.name: logits}
            tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
            # The binding lets ONNX Runtime read and write torch's memory without a copy.
            binding = session.io_binding()
            for name, tensor in tensors.items():
                bind = binding.bind_output if name == output.name else binding.bind_input
                dtype = _NUMPY_DTYPES[tensor.dtype]
                bind(name, *device, dtype, tuple(tensor.shape), tensor.data_ptr())
            if features.is_cuda:
                torch.cuda.synchronize(self.device)  # ONNX Runtime uses a separate CUDA stream.
            try:
                session.run_with_iobinding(binding)
            except RuntimeError as error:
                if "Failed to allocate memory" in str(error) or "out of memory" in str(error):
                    raise torch.OutOfMemoryError(str(error)) from error
                raise
            binding.synchronize_outputs()
            return logits

        return compute_logits

    def _create_session(self, graph: bytes) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.enable_mem_pattern = False  # The tensor shapes differ for every cloud.
        # The default order runs all of a layer's Gather nodes before any Gemm, using more memory.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        # Otherwise its idle threads spin while torch's threads build the next plan.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if self.device.type == "cpu":
            return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        # The CUDA provider links to libraries, such as cuRAND, that torch does not load.
        onnxruntime.preload_dlls()
        # By default, ONNX Runtime silently falls back to the CPU for a node or the whole graph.
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.use_deterministic_compute = True
        provider = "CUDAExecutionProvider", {"device_id": self.device.index or 0, "use_tf32": 0}
        try:
            return onnxruntime.InferenceSession(graph, options, [provider], enable_fallback=0)
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
            raise EngineError(
                f"ONNX Runtime's CUDA provider did not load on {self.device}, or cannot run the "
                "whole graph: check the NVIDIA driver and that onnxruntime-gpu[cuda] is installed, "
                f"or select another engine. ONNX Runtime reported: {error}"
            ) from error


def _convert_to_table(lists: PairLists) -> NeighbourTable:
    table = np.full((len(lists.pair_counts), lists.output_count), -1, np.int32)
    for entries, input_start, output_start, count in zip(
        table, lists.input_starts, lists.output_starts, lists.pair_counts, strict=True
    ):
        entries[lists.rows[output_start:][:count]] = lists.rows[input_start:][:count]
    return NeighbourTable(torch.from_numpy(table))
