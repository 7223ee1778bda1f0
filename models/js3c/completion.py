"""JS3C-Net's scene completion: voxel pooling, a dense decoder, and point-voxel interaction.

Completion class 0 is empty, and class k + 1 is segmentation class k.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from scipy.spatial import cKDTree
from torch import Tensor, nn
from torch.nn import functional

from models.geometry.completion_grid import GRID_ORIGIN_M, GRID_VOXEL_SIZE_M

POOL_SLOTS = 5
NEIGHBOUR_COUNT = 8


class PooledCrop(NamedTuple):
    """The occupied voxels of one crop of the completion grid."""

    voxel_indices: Tensor  # (V, 3), relative to `corner`.
    features: Tensor  # (V, channels)
    corner: tuple[int, int]  # The crop's first x and y index in the grid.


def pool_points(voxel_indices: Tensor, features: Tensor, corner: tuple[int, int]) -> PooledCrop:
    """Average each voxel's first `POOL_SLOTS` points, padding with its first point."""
    x, y, z = voxel_indices.T
    keys, order = (x << 32 | y << 16 | z).sort(stable=True)
    counts = keys.unique_consecutive(return_counts=True)[1]
    starts = counts.cumsum(0) - counts
    slots = torch.arange(POOL_SLOTS, device=voxel_indices.device)
    points = order[starts[:, None] + slots * (slots < counts[:, None])]
    slot_features = features.index_select(0, points.flatten())
    mean = slot_features.view(len(points), POOL_SLOTS, features.shape[1]).mean(1)
    return PooledCrop(voxel_indices[points[:, 0]], mean, corner)


class CompletionNet(nn.Module):
    def __init__(self, class_count: int, width: int, embedding: bool, interaction: bool) -> None:
        """The input is the logits and the shape embedding, or without one the U-Net features."""
        super().__init__()
        channel_count = class_count + 1
        self.stem = nn.Conv3d(class_count * embedding + width, 16, 7, stride=2, padding=3)
        self.stem_norm = nn.BatchNorm3d(16)
        self.mains = nn.ModuleList(
            nn.Sequential(_make_conv_block(c, 32), _make_conv_block(32, 32)) for c in (16, 32)
        )
        self.shortcuts = nn.ModuleList(_make_conv_block(channels, 32) for channels in (16, 32))
        self.firsts = nn.ModuleList(
            _make_conv_block(32, 32, dilation=dilation) for dilation in (1, 2, 2)
        )
        self.seconds = nn.ModuleList(
            _make_conv_block(32, 32, dilation=dilation) for dilation in (1, 2, 2)
        )
        self.coarse = nn.Sequential(
            _make_conv_block(96, 64, size=1), nn.Conv3d(64, channel_count, 1)
        )
        self.interaction = PointVoxelInteraction(width, channel_count) if interaction else None
        self.upsample = _make_conv_block(channel_count, 8 * channel_count, size=1)
        # The last layer is a batch norm, which without this prior would need thousands of steps to
        # learn that almost every voxel is empty.
        with torch.no_grad():
            self.upsample.get_parameter("1.weight").fill_(2)
            self.upsample.get_parameter("1.bias")[:8] = 6

    def forward(self, crops: Sequence[PooledCrop], shape: Sequence[int]) -> Tensor:
        """Return (crops, X, Y, Z, classes + 1) logits. Each size in `shape` must be even."""
        x = torch.stack([convolve_sparse_crop(self.stem, crop, shape) for crop in crops])
        x = self.stem_norm(x.movedim(-1, 1)).relu()  # The memory format is channels-last.
        for main, shortcut in zip(self.mains, self.shortcuts, strict=True):
            x = main(x) + shortcut(x)
        scales = []
        for first, second in zip(self.firsts, self.seconds, strict=True):
            x = first(x)
            x = x + second(x)
            scales.append(x)
        x = self.coarse(torch.cat(scales, dim=1))
        if self.interaction is not None:
            x = self.interaction(x.movedim(1, -1), crops).movedim(-1, 1)
        # Channel 8k + 4i + 2j + l of a coarse voxel is class k in its octant (i, j, l).
        fine: Tensor = self.upsample(x).unflatten(1, (-1, 2, 2, 2))
        return fine.permute(0, 5, 2, 6, 3, 7, 4, 1).reshape(len(crops), *shape, -1)


class PointVoxelInteraction(nn.Module):
    """Refines each coarse voxel from the shape embeddings of the nearest occupied voxels."""

    def __init__(self, width: int, channel_count: int) -> None:
        super().__init__()
        self.width = width
        self.weigh = _make_perceptron(10, width)
        self.fuse = _make_perceptron(width + channel_count, channel_count)

    def forward(self, coarse: Tensor, crops: Sequence[PooledCrop]) -> Tensor:
        """Refine (crops, X, Y, Z, channels) logits. The embeddings receive no gradient."""
        axes = [torch.arange(size, device=coarse.device) for size in coarse.shape[1:4]]
        centres = 2.0 * torch.cartesian_prod(*axes) + 1
        relations, embeddings = [], []
        for crop in crops:
            corner = centres.new_tensor(GRID_ORIGIN_M) + GRID_VOXEL_SIZE_M * centres.new_tensor(
                [*crop.corner, 0]
            )
            query, support = (
                corner + GRID_VOXEL_SIZE_M * centres,
                corner + GRID_VOXEL_SIZE_M * (crop.voxel_indices + 0.5),
            )
            embedding = crop.features.detach()[:, -self.width :]
            if not len(support):
                support, embedding = corner[None], embedding.new_zeros(1, self.width)
            nearest = _find_nearest(support, query)
            support = support[nearest]
            query = query[:, None].expand_as(support)
            distance = (support - query).norm(dim=2, keepdim=True)
            relations.append(torch.cat([support - query, query, support, distance], dim=2))
            embeddings.append(embedding[nearest])
        weights = self.weigh(torch.cat(relations).flatten(0, 1)).view(
            -1, NEIGHBOUR_COUNT, self.width
        )
        gathered = (weights * torch.cat(embeddings)).mean(1)
        fused: Tensor = self.fuse(torch.cat([gathered, coarse.flatten(0, 3)], dim=1))
        return fused.view(coarse.shape)


def convolve_sparse_crop(conv: nn.Conv3d, crop: PooledCrop, shape: Sequence[int]) -> Tensor:
    """Apply a 7×7×7 convolution of stride 2 to the occupied voxels, giving (X/2, Y/2, Z/2, out).

    About 1% of the voxels are occupied, and the dense convolution is 40% of the decoder's cost.
    """
    x, y, z = (size // 2 + 4 for size in shape)
    # Tap k maps input index c to (c + 3 − k) / 2, so a voxel uses only the taps of one parity.
    taps = functional.pad(conv.weight, (0, 1) * 3).permute(1, 2, 3, 4, 0)
    tap_offsets = torch.arange(4, device=taps.device)
    tap_offsets = ((tap_offsets[:, None] * y + tap_offsets)[..., None] * z + tap_offsets).flatten()
    last_output, parity = (crop.voxel_indices + 3) // 2 + 2, (crop.voxel_indices + 3) % 2
    last_flat_index = (last_output[:, 0] * y + last_output[:, 1]) * z + last_output[:, 2]
    out = taps.new_zeros(x * y * z, conv.out_channels)
    for i, j, k in product((0, 1), repeat=3):
        rows = (parity == parity.new_tensor([i, j, k])).all(1).nonzero()[:, 0]
        values = crop.features.index_select(0, rows) @ taps[:, i::2, j::2, k::2].flatten(1)
        targets = (last_flat_index[rows, None] - tap_offsets).flatten()
        out.index_add_(0, targets, values.view(len(targets), conv.out_channels).to(out.dtype))
    assert conv.bias is not None
    return out.view(x, y, z, -1)[2:-2, 2:-2, 2:-2] + conv.bias


def _find_nearest(support: Tensor, query: Tensor) -> Tensor:
    """Return (queries, NEIGHBOUR_COUNT) indices into `support`, repeated if it has fewer points."""
    ranks = [1 + rank % len(support) for rank in range(NEIGHBOUR_COUNT)]
    tree = cKDTree(support.cpu().numpy())
    indices = tree.query(query.cpu().numpy(), ranks, workers=torch.get_num_threads())[1]
    return torch.from_numpy(indices).to(query.device)


def _make_conv_block(
    in_channels: int, out_channels: int, size: int = 3, dilation: int = 1
) -> nn.Module:
    conv = nn.Conv3d(
        in_channels, out_channels, size, padding=dilation * (size // 2), dilation=dilation
    )
    return nn.Sequential(conv, nn.BatchNorm3d(out_channels), nn.ReLU(inplace=True))


def _make_perceptron(in_channels: int, out_channels: int) -> nn.Module:
    linear = nn.Linear(in_channels, out_channels, bias=False)
    return nn.Sequential(linear, nn.BatchNorm1d(out_channels), nn.LeakyReLU(0.2, inplace=True))
