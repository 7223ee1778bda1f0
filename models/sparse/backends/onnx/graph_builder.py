"""An engine that records each operation as standard ONNX operators instead of computing it.

The names of the graph and of its values are part of the exported file, and so of a model's digest.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from models.sparse.engine import Affine, Engine, Plan
from models.sparse.voxel_keys import KeyLayout

OPSET = 18
IR_VERSION = 9
_CENTRE_OFFSET = 13  # the offset of a 3×3×3 kernel that maps each row to itself


def name_kernel_maps[KernelMapT](plan: Plan[KernelMapT]) -> dict[str, KernelMapT]:
    """Return the kernel maps of `plan`, keyed by the names of the graph's inputs."""
    maps_by_prefix = {"same": plan.submanifold, "down": plan.downsample, "up": plan.upsample}
    return {
        f"{prefix}_{level}": kernel_map
        for prefix, kernel_maps in maps_by_prefix.items()
        for level, kernel_map in enumerate(kernel_maps)
    }


class OnnxGraphBuilder(Engine[onnx.ValueInfoProto]):
    """Builds a graph. The tensors that it returns are empty placeholders for graph values.

    By default a convolution multiplies only the pairs that exist, which is about twice as fast on
    a CPU. With `dense`, it multiplies every entry of the neighbour table. No shape then depends on
    a tensor's values, so a GPU never has to synchronise with the host.
    """

    name = "onnx-graph-builder"

    def __init__(self, dense: bool = False) -> None:
        super().__init__()
        self._is_dense = dense
        self._inputs: list[onnx.ValueInfoProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._value_names: dict[Tensor, str] = {}
        self._get_offset_groups = cache(self._split_table)
        self._get_pair_lists = cache(self._list_pairs)

    def add_input(self, name: str, channel_count: int) -> Tensor:
        """Declare a float32 input with one row for each voxel of level 0."""
        shape: list[str | int] = ["voxels_0", channel_count]
        self._inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return self._make_placeholder(name)

    def build_plan(self, keys: Tensor, layout: KeyLayout, depth: int) -> Plan[onnx.ValueInfoProto]:
        """Declare the neighbour tables, each (offsets, output rows) int32, as graph inputs."""
        shapes = Plan(
            keys,
            [],
            submanifold=[(27, f"voxels_{level}") for level in range(depth)],
            downsample=[(8, f"voxels_{level + 1}") for level in range(depth - 1)],
            upsample=[(8, f"voxels_{level}") for level in range(depth - 1)],
        )
        tables = [
            helper.make_tensor_value_info(name, TensorProto.INT32, shape)
            for name, shape in name_kernel_maps(shapes).items()
        ]
        self._inputs += tables
        upsample_start = 2 * depth - 1
        return Plan(keys, [], tables[:depth], tables[depth:upsample_start], tables[upsample_start:])

    def convolve(
        self,
        inputs: Sequence[Tensor],
        weight: Tensor,
        kernel_map: onnx.ValueInfoProto | None,
        norm: Affine | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        x = inputs[0] if len(inputs) == 1 else self.add_node("Concat", *inputs, axis=1)
        if norm is not None:
            x = self.add_node("Relu", self.add_affine(x, norm))
        accumulator = [] if residual is None else [residual]
        if kernel_map is None:
            return self.add_node("Gemm", x, weight[0], *accumulator)
        if self._is_dense:
            return self._add_dense_products(x, weight, kernel_map.name, accumulator)
        return self._add_pair_products(x, weight, kernel_map.name, accumulator)

    def _add_pair_products(
        self, x: Tensor, weight: Tensor, table_name: str, accumulator: list[Tensor]
    ) -> Tensor:
        """Add a gather, a product and a scatter for each offset to the optional `accumulator`."""
        pair_lists = self._get_pair_lists(table_name, len(weight))
        if len(weight) == 27:
            y = self.add_node("Gemm", x, weight[_CENTRE_OFFSET], *accumulator)
        elif accumulator:
            (y,) = accumulator
        else:
            row_count = self.add_node("Shape", self._make_placeholder(table_name), start=1)
            shape = self.add_node("Concat", row_count, torch.tensor([weight.shape[2]]), axis=0)
            y = self.add_node("ConstantOfShape", shape)
        # ScatterND has a data race on repeated indices. One offset's output rows are distinct.
        for offset, (input_rows, output_rows) in pair_lists.items():
            products = self.add_node(
                "MatMul", self.add_node("Gather", x, input_rows), weight[offset]
            )
            y = self.add_node("ScatterND", y, output_rows, products, reduction="add")
        return y

    def _add_dense_products(
        self, x: Tensor, weight: Tensor, table_name: str, accumulator: list[Tensor]
    ) -> Tensor:
        """Add a gather and a product for each group of offsets to the optional `accumulator`."""
        # The padding appends a row of zeros, which index -1 selects.
        x = self.add_node("Pad", x, torch.tensor([0, 0, 1, 0]))
        groups = self._get_offset_groups(table_name, len(weight))
        for input_rows, matrices in zip(groups, weight.chunk(len(groups)), strict=True):
            gathered = self.add_node("Flatten", self.add_node("Gather", x, input_rows))
            accumulator = [self.add_node("Gemm", gathered, matrices.flatten(0, 1), *accumulator)]
        return accumulator[0]

    def add_affine(self, x: Tensor, norm: Affine) -> Tensor:
        """Add the nodes of x · scale + shift."""
        return self.add_node("Add", self.add_node("Mul", x, norm.scale), norm.shift)

    def add_node(self, op_type: str, *inputs: Tensor, **attributes: Any) -> Tensor:
        """Add a node. An input that is not a placeholder of this graph becomes a constant."""
        input_names = [self._value_names.get(x) or self._add_constant(x) for x in inputs]
        output_name = f"{op_type.lower()}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, input_names, [output_name], **attributes))
        return self._make_placeholder(output_name)

    def serialise_model(self, output_name: str, output: Tensor, channel_count: int) -> bytes:
        """Declare `output` as the graph's output, and return the serialised ONNX model."""
        self._nodes.append(helper.make_node("Identity", [self._value_names[output]], [output_name]))
        shape: list[str | int] = ["voxels_0", channel_count]
        outputs = [helper.make_tensor_value_info(output_name, TensorProto.FLOAT, shape)]
        graph = helper.make_graph(self._nodes, "head", self._inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        return bytes(model.SerializeToString())

    def _list_pairs(self, name: str, offset_count: int) -> dict[int, tuple[Tensor, Tensor]]:
        """Return the (pairs,) input rows and (pairs, 1) output rows of each non-centre offset."""
        table, pair_lists = self._make_placeholder(name), {}
        for offset in range(offset_count):
            if offset != _CENTRE_OFFSET:
                entries = self.add_node("Gather", table, torch.tensor([offset]))
                entries = self.add_node("Reshape", entries, torch.tensor([-1]))
                mask = self.add_node("Greater", entries, torch.tensor([-1], dtype=torch.int32))
                output_rows = self.add_node("Transpose", self.add_node("NonZero", mask))
                pair_lists[offset] = self.add_node("Compress", entries, mask, axis=0), output_rows
        return pair_lists

    def _split_table(self, name: str, offset_count: int) -> list[Tensor]:
        """Split a table into groups of two or three offsets, which bounds a gather's memory."""
        table = self._make_placeholder(name)
        groups = torch.arange(offset_count).split(3 if offset_count == 27 else 2)
        return [
            self.add_node("Transpose", self.add_node("Gather", table, group)) for group in groups
        ]

    def _make_placeholder(self, name: str) -> Tensor:
        placeholder = torch.empty(0)
        self._value_names[placeholder] = name
        return placeholder

    def _add_constant(self, tensor: Tensor) -> str:
        name = f"constant_{len(self._constants)}"
        values = np.ascontiguousarray(tensor.detach().cpu().numpy())
        self._constants.append(numpy_helper.from_array(values, name))
        return name
