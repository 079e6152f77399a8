"""A 3D CNN that estimates the size of the clumps in a volume. Model, volumes and data set all scale.

Each volume is generated from its index when it is read, so the data set needs no files.
"""

import torch
import torch.nn.functional as F
from torch import nn

from autostage.runtime import Training

CLUMPS = 16
SMALLEST_EDGE = 4


class Volumes(torch.utils.data.Dataset):
    """Gaussian clumps of one radius, at random places in a cube. The label, from -1 to 1, sets the radius."""

    def __init__(self, volumes: int, edge: int) -> None:
        self.volumes, self.axis = volumes, torch.linspace(0, 1, edge)

    def __len__(self) -> int:
        return self.volumes

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        random = torch.Generator().manual_seed(index)
        label = 2 * torch.rand(1, generator=random) - 1
        centres, radius = torch.rand(3, CLUMPS, 1, generator=random), 0.1 + 0.05 * label
        x, y, z = torch.exp(-((self.axis - centres) / radius).square().clamp(max=20))
        return torch.einsum("cx,cy,cz->xyz", x, y, z).unsqueeze(0), label


class CNN(nn.Module):
    """Each level has `depth` convolutions and halves the edge, so a larger volume gets more levels."""

    def __init__(self, edge: int, channels: int, depth: int) -> None:
        super().__init__()
        levels, before = [], 1
        for level in range((edge // SMALLEST_EDGE).bit_length() - 1):
            layers: list[nn.Module] = []
            after = channels << min(level, 3)
            for _ in range(depth):
                layers += [nn.Conv3d(before, after, 3, padding=1), nn.GroupNorm(1, after), nn.ReLU()]
                before = after
            levels.append(nn.Sequential(*layers, nn.MaxPool3d(2)))
        self.levels, self.head = nn.Sequential(*levels), nn.Linear(before, 1)

    def forward(self, volume: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return F.mse_loss(self.head(self.levels(volume).mean((2, 3, 4))), label)


def job(edge: int, channels: int, depth: int, volumes: int, lr: float = 1e-3) -> Training:
    if edge < 2 * SMALLEST_EDGE:
        raise ValueError(f"edge must be at least {2 * SMALLEST_EDGE}, not {edge}")
    return Training(
        model=lambda: CNN(edge, channels, depth),
        dataset=Volumes(volumes, edge),
        optimizer=lambda named: torch.optim.AdamW(named, lr=lr),
    )
