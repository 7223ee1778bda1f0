"""The baseline: the segmentation network and its weights, in idiomatic spconv layers."""

import logging
from typing import Any

import spconv.pytorch as spconv
import torch
from torch import Tensor, nn

from models.js3c.network import ConvBlock, SegmentationNet
from models.sparse.layers import SparseConv

# spconv calls a deprecated function of this module, which logs a warning.
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)


class SpconvNetwork:
    def __init__(self, network: Any) -> None:
        self.network: SegmentationNet = network
        self.layers = {network.stem: _convert_conv(network.stem, spconv.SubMConv3d, 3, "same0")}
        for blocks in (network.encoders, network.decoders):
            for level, block in enumerate(blocks):
                for conv in (block.first, block.second):
                    self.layers[conv] = _convert_conv(conv, spconv.SubMConv3d, 3, f"same{level}")
        for level, (down, up) in enumerate(zip(network.downs, network.ups, strict=True)):
            self.layers[down] = _convert_conv(
                down, spconv.SparseConv3d, 2, f"down{level}", stride=2
            )
            self.layers[up] = _convert_conv(up, spconv.SparseInverseConv3d, 2, f"down{level}")

    def voxelise_points(self, points: Tensor) -> tuple[Any, Tensor]:
        """Convert (N, 4) `points` to a sparse tensor, and return it with each point's row index."""
        cells = (points[:, :3] * self.network.architecture.voxels_per_metre).floor().long()
        cells -= cells.amin(0) // 64 * 64
        shape = (cells.amax(0) // 64 * 64 + 64).tolist()
        keys = (cells[:, 0] * shape[1] + cells[:, 1]) * shape[2] + cells[:, 2]
        keys, rows, counts = keys.unique(return_inverse=True, return_counts=True)
        indices = torch.zeros(len(keys), 4, dtype=torch.int32, device=points.device)
        indices[rows, 1:] = cells.int()
        features = (rows.bincount(points[:, 3]) / counts)[:, None].to(self.network.stem.weight)
        return spconv.SparseConvTensor(features, indices, shape, batch_size=1), rows

    @torch.no_grad()
    def predict_labels(self, points: Tensor) -> Tensor:
        network = self.network
        x, rows = self.voxelise_points(points)
        h = _convert_norm(network.norm)(
            self._run_level(self.layers[network.stem](x), 0).features
        ).relu_()
        assert network.embedding is not None
        labels: Tensor = network.classifier(h + network.embedding(h)).argmax(1)[rows]
        return labels

    def _run_level(self, x: Any, level: int) -> Any:
        network: Any = self.network
        skip = self._run_block(network.encoders[level], x)
        if level == len(network.downs):
            return skip
        x = self._run_level(self.layers[network.downs[level]](skip), level + 1)
        x = self.layers[network.ups[level]](x)
        concatenated = x.replace_feature(torch.cat([skip.features, x.features], dim=1))
        return self._run_block(network.decoders[level], concatenated)

    def _run_block(self, block: ConvBlock, x: Any) -> Any:
        assert block.second is not None
        y = self.layers[block.second](self.layers[block.first](x))
        residual = x.features if block.shortcut is None else x.features @ block.shortcut.weight[0]
        return y.replace_feature(y.features + residual)


def _convert_norm(norm: Any) -> nn.Module:
    batch_norm = nn.BatchNorm1d(len(norm.weight), norm.EPS).to(norm.weight)
    batch_norm.load_state_dict(norm.state_dict(), strict=False)
    return batch_norm.eval()


def _convert_conv(
    conv: SparseConv, layer_type: Any, kernel_size: int, key: str, **options: int
) -> Any:
    _, in_channels, out_channels = conv.weight.shape
    layer = layer_type(
        in_channels, out_channels, kernel_size, bias=False, indice_key=key, **options
    )
    layer.weight.data = conv.weight.permute(2, 0, 1).reshape(layer.weight.shape).contiguous()
    pre_activation = [] if conv.norm is None else [_convert_norm(conv.norm), nn.ReLU(inplace=True)]
    return spconv.SparseSequential(*pre_activation, layer).eval()
