"""JS3C-Net's segmentation network: a sparse U-Net, the shape embedding and a classifier.

The attribute names of the modules are the tensor keys of stored weights.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self, cast

from torch import Tensor, nn
from torch.nn.utils import fuse_linear_bn_eval

from models.js3c.architecture import Architecture
from models.js3c.features import count_feature_channels
from models.sparse.engine import Engine, Plan
from models.sparse.layers import SparseBatchNorm, SparseConv


class NetworkOutput(NamedTuple):
    """The per-row outputs of `SegmentationNet`."""

    logits: Tensor  # (rows, classes)
    features: Tensor  # (rows, widths[0]): the shape embedding if present, else the U-Net's output


class ConvBlock(nn.Module):
    """One submanifold convolution or, if `residual`, two with a residual connection."""

    def __init__(self, in_channels: int, out_channels: int, residual: bool) -> None:
        super().__init__()
        self.first = SparseConv(27, in_channels, out_channels)
        self.second = SparseConv(27, out_channels, out_channels) if residual else None
        self.shortcut = None
        if residual and in_channels != out_channels:
            self.shortcut = SparseConv(1, in_channels, out_channels, preactivation=False)

    def forward[KernelMapT](
        self, engine: Engine[KernelMapT], inputs: Sequence[Tensor], kernel_map: KernelMapT
    ) -> Tensor:
        y: Tensor = self.first(engine, inputs, kernel_map)
        if self.second is not None:
            residual = inputs[0] if self.shortcut is None else self.shortcut(engine, inputs, None)
            y = self.second(engine, [y], kernel_map, residual)
        return y


class ConvStack(nn.Module):
    """`depth` submanifold convolutions, with a residual connection around each pair or odd one."""

    def __init__(self, channels: int, depth: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(SparseConv(27, channels, channels) for _ in range(depth))

    def forward[KernelMapT](
        self, engine: Engine[KernelMapT], inputs: Sequence[Tensor], kernel_map: KernelMapT
    ) -> Tensor:
        x = residual = inputs[0]
        for index, conv in enumerate(self.convs):
            if index % 2 or index == len(self.convs) - 1:
                x = residual = conv(engine, [x], kernel_map, residual)
            else:
                x = conv(engine, [x], kernel_map)
        return x


class SegmentationNet(nn.Module):
    """Maps voxel features to class logits on any engine."""

    def __init__(self, architecture: Architecture, class_count: int) -> None:
        super().__init__()
        self.architecture = architecture
        widths, residual = architecture.widths, architecture.residual
        width_pairs = list(pairwise(widths))
        feature_channels = count_feature_channels(architecture.features)
        self.stem = SparseConv(27, feature_channels, widths[0], preactivation=False)
        self.adds_skips = bool(architecture.encoder_depths)
        self.encoders = nn.ModuleList(
            map(ConvStack, widths, architecture.encoder_depths)
            if self.adds_skips
            else (ConvBlock(width, width, residual) for width in widths)
        )
        self.downs = nn.ModuleList(SparseConv(8, fine, coarse) for fine, coarse in width_pairs)
        self.ups = nn.ModuleList(SparseConv(8, coarse, fine) for fine, coarse in width_pairs)
        self.decoders = nn.ModuleList(
            map(ConvStack, widths, architecture.decoder_depths)
            if self.adds_skips
            else (ConvBlock(2 * fine, fine, residual) for fine in widths[:-1])
        )
        self.norm = SparseBatchNorm(widths[0])
        self.embedding = None
        if architecture.embedding:
            self.embedding = nn.Sequential(
                nn.Linear(widths[0], widths[0], bias=False),
                nn.BatchNorm1d(widths[0]),
                nn.LeakyReLU(0.2, inplace=True),
            )
        self.classifier = nn.Linear(widths[0], class_count)
        # The weight and bias of the embedding's linear layer, fused with its batch norm.
        self._fused_embedding: tuple[Tensor, Tensor] | None = None

    def forward[KernelMapT](
        self,
        engine: Engine[KernelMapT],
        features: Tensor,
        plan: Plan[KernelMapT],
        rows: Tensor | None = None,
    ) -> NetworkOutput:
        """Classify the voxels in `rows`, or all voxels. `plan.point_to_voxel` gives every point."""
        x = self.run_unet(engine, features, plan)
        scale, shift = self.norm(engine, [x])
        hidden = shift.addcmul(x, scale).relu_()
        if rows is not None:
            hidden = hidden.index_select(0, rows)
        classifier = self.classifier.weight, self.classifier.bias
        if self.embedding is None:
            return NetworkOutput(engine.apply_linear(hidden, *classifier), hidden)
        if self._fused_embedding is None or self.training:
            embedded = self.embedding(hidden)
        else:
            embedded = self.embedding[2](engine.apply_linear(hidden, *self._fused_embedding))
        return NetworkOutput(engine.apply_linear(hidden + embedded, *classifier), embedded)

    def run_unet[KernelMapT](
        self, engine: Engine[KernelMapT], features: Tensor, plan: Plan[KernelMapT]
    ) -> Tensor:
        """Map (voxels, feature channels) to (voxels, widths[0]), using only engine operations."""
        x = self.stem(engine, [features], plan.submanifold[0])
        skips = []
        for level, downsample in enumerate(self.downs):
            skips.append(self.encoders[level](engine, [x], plan.submanifold[level]))
            x = downsample(engine, [skips[-1]], plan.downsample[level])
        x = self.encoders[-1](engine, [x], plan.submanifold[-1])
        for level in reversed(range(len(self.ups))):
            skip = skips.pop()
            x = self.ups[level](
                engine, [x], plan.upsample[level], skip if self.adds_skips else None
            )
            inputs = [x] if self.adds_skips else [skip, x]
            x = self.decoders[level](engine, inputs, plan.submanifold[level])
        return cast(Tensor, x)

    def freeze_for_inference(self) -> Self:
        """Disable gradients and cache the norms. Do not modify or move the weights afterwards."""
        self.eval().requires_grad_(False)
        for module in self.modules():
            if isinstance(module, SparseBatchNorm):
                module.freeze_for_inference()
        if self.embedding is not None:
            layers: Any = self.embedding
            fused = fuse_linear_bn_eval(layers[0], layers[1])
            self._fused_embedding = fused.weight.detach(), fused.bias.detach()
        return self
