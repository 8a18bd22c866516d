"""What both networks are made of."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH = 512
STEPS = 9
"""The policies see the current frame and eight before it, at 5 Hz."""


class Scale(nn.Module):
    """A learned factor for each channel."""

    def __init__(self, *shape: int, mean: float = 1.0) -> None:
        super().__init__()
        self.gamma = nn.Parameter(mean * (1 + 0.2 * torch.randn(shape)))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma


class Pixels(nn.Module):
    """Joins the cameras, and centres their values."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.full((1, 24, 1, 1), 127.5))
        self.register_buffer("std", torch.full((1, 24, 1, 1), 63.75))

    def forward(self, img: Tensor, big_img: Tensor) -> Tensor:
        return (torch.cat([img.to(self.mean.dtype), big_img.to(self.mean.dtype)], 1) - self.mean) / self.std


def encoder(size: int) -> nn.Module:
    return nn.Sequential(nn.Linear(size, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))


class Mlp(nn.Module):
    """Residual, and normalised first."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm, self.c_fc, self.c_proj = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.c_proj(F.gelu(self.c_fc(self.norm(x)), approximate="tanh"))


class Attention(nn.Module):
    """Residual, and normalised first. A token sees those of its own step and of earlier ones."""

    HEADS = 8

    def __init__(self, tokens_per_step: int, *, qk_norm: bool) -> None:
        super().__init__()
        self.norm, self.c_attn, self.c_proj = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.q_norm, self.k_norm = (nn.LayerNorm(WIDTH // self.HEADS) if qk_norm else nn.Identity() for _ in "qk")
        step = torch.arange(STEPS).repeat_interleave(tokens_per_step)
        self.register_buffer("mask", (step[:, None] >= step)[None, None])

    def forward(self, x: Tensor) -> Tensor:
        batch, tokens, _ = x.shape
        depth = WIDTH // self.HEADS
        q, k, v = self.c_attn(self.norm(x)).view(batch, tokens, 3, self.HEADS, depth).permute(2, 0, 3, 1, 4).unbind(0)
        scores = self.q_norm(q) @ self.k_norm(k).transpose(-2, -1) * depth**-0.5
        y = scores.masked_fill(~self.mask, float("-inf")).softmax(-1) @ v
        return x + self.c_proj(y.transpose(1, 2).reshape(batch, tokens, WIDTH))
