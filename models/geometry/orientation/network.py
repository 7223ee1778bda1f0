"""The network that scores a hypothesis: whether a raster shows an upright scene in metres."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

from models.geometry.orientation.windows import HEIGHT_EDGES_M

WEIGHTS_PATH = Path(__file__).with_name("weights.safetensors")


class HypothesisScorer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        width = len(HEIGHT_EDGES_M) + 1
        for output_width, size, stride in (
            (24, 2, 2),
            (32, 3, 2),
            (32, 3, 1),
            (48, 3, 2),
            (64, 3, 1),
        ):
            conv = nn.Conv2d(width, output_width, size, stride, (size - 1) // 2, bias=False)
            layers += [conv, nn.BatchNorm2d(output_width), nn.ReLU(inplace=True)]
            width = output_width
        self.encoder = nn.Sequential(*layers)
        self.head = nn.Sequential(nn.Linear(2 * width + 1, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, rasters: Tensor, fractions: Tensor) -> Tensor:
        """Return (B,) log odds for `rasters` (B, H, W, 16) and each window's `fraction` (B,)."""
        features = self.encoder(rasters.float().permute(0, 3, 1, 2)).flatten(2)
        pooled = [features.mean(2), features.amax(2), fractions.clamp(min=0.03).log()[:, None]]
        log_odds: Tensor = self.head(torch.cat(pooled, dim=1))[:, 0]
        return log_odds


@cache
def load_scorer() -> HypothesisScorer:
    """Return the bundled network, on the CPU."""
    from safetensors.torch import load_file

    with torch.random.fork_rng(devices=[]):  # Initialisation must not advance a training run's RNG.
        scorer = HypothesisScorer()
    scorer.load_state_dict(load_file(WEIGHTS_PATH))
    return scorer.eval().requires_grad_(False)
