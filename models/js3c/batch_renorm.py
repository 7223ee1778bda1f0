"""Batch renormalisation (Ioffe, 2017), for training scene completion on crops.

The statistics of one crop differ greatly from those of the data set. Standard batch normalisation
would amplify the scores of a class that is absent from a crop, and its running statistics would
then match no crop.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

MOMENTUM = 0.05


class BatchRenorm(nn.BatchNorm1d):
    """Computes the evaluation-mode output with the batch norm gradient, for inputs of any rank."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            running_statistics = self.running_mean, self.running_var
            return functional.batch_norm(
                x, *running_statistics, self.weight, self.bias, eps=self.eps
            )
        with torch.no_grad():
            mean, variance = torch.zeros_like(self.weight), torch.zeros_like(self.weight)
            functional.batch_norm(x, mean, variance, training=True, momentum=1.0)
            momentum = (1 / self.num_batches_tracked.add_(1)).clamp(min=MOMENTUM)
            # A crop's deviation from the running mean contributes to the total variance.
            self.running_mean.lerp_(mean, momentum)
            self.running_var.lerp_(variance + (mean - self.running_mean) ** 2, momentum)
            inverse_deviation = (self.running_var + self.eps).rsqrt()
            scale = (variance + self.eps).sqrt() * inverse_deviation
            shift = (mean - self.running_mean) * inverse_deviation
        weight, bias = self.weight * scale, self.bias + self.weight * shift
        return functional.batch_norm(x, None, None, weight, bias, training=True, eps=self.eps)


def convert_to_batch_renorm(network: nn.Module) -> None:
    """Replace each batch norm of `network` in place, preserving its state."""
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm3d):
            norm = BatchRenorm(module.num_features)
            norm.load_state_dict(module.state_dict())
            network.set_submodule(name, norm)
