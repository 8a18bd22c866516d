"""The 383 M network: a ConvNeXt-XLarge, and two transformers over nine steps of 32 tokens."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tools.networks.layers import STEPS, WIDTH, Attention, Mlp, Pixels, Scale, encoder

WIDTHS, DEPTHS = (256, 512, 1024, 2048), (3, 3, 27, 3)
_FRAME_TOKENS = 32
_HEAD_WIDTH = 704  # not published; this one gives the real file's size
_BRANCHES = (("plan", "lead", "lead_prob", "desire_state"), ("action",))  # the other heads see only this frame


class LayerNorm2d(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv_dw, self.norm = nn.Conv2d(width, width, 7, padding=3, groups=width), nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.layer_scale = Scale(width, 1, 1, mean=0.3)

    def forward(self, x: Tensor) -> Tensor:
        y = self.fc2(F.gelu(self.fc1(self.norm(self.conv_dw(x).permute(0, 2, 3, 1)))))
        return self.layer_scale(y.permute(0, 3, 1, 2)) + x


def _convnext(widths: tuple[int, ...], depths: tuple[int, ...]) -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(24, widths[0], 4, 4), LayerNorm2d(widths[0])]
    for before, width, depth in zip((0, *widths), widths, depths, strict=False):
        if before:
            layers += [LayerNorm2d(before), nn.Conv2d(before, width, 2, 2)]
        layers += [ConvNeXtBlock(width) for _ in range(depth)]
    return nn.Sequential(*layers, LayerNorm2d(widths[-1]), nn.Conv2d(widths[-1], WIDTH, 1))


class Policy(nn.Module):
    def __init__(self, rows: int, layers: int) -> None:
        super().__init__()
        self.mlps = nn.Sequential(Mlp(2 * WIDTH), Mlp(2 * WIDTH))
        self.position = nn.Parameter(0.3 * torch.randn(1, STEPS * _FRAME_TOKENS, WIDTH))
        self.encoders = nn.ModuleList(encoder(size) for size in (8 * rows, 2, 2))
        blocks = (block for _ in range(layers) for block in (Attention(_FRAME_TOKENS, qk_norm=True), Mlp(2 * WIDTH)))
        self.transformer = nn.Sequential(*blocks)

    def forward(self, x: Tensor, *conditions: Tensor) -> Tensor:
        x = self.mlps(x) + self.position
        for encode, condition in zip(self.encoders, conditions, strict=True):
            x = x + encode(condition.flatten(1))[:, None]
        return self.transformer(x)[:, -1]


class Big(nn.Module):
    def __init__(
        self,
        sizes: Mapping[str, int],
        rows: int,
        widths: tuple[int, ...] = WIDTHS,
        depths: tuple[int, ...] = DEPTHS,
        layers: int = 4,
    ) -> None:
        """`sizes` has the heads in their order, and `rows` is how many steps of history are given."""
        super().__init__()
        self.names = list(sizes)
        self.pixels, self.vision = Pixels(), _convnext(widths, depths)
        self.policies = nn.ModuleList(Policy(rows, layers) for _ in _BRANCHES)
        learned = {name: size for name, size in sizes.items() if name not in ("hidden_state", "pad")}
        self.heads = nn.ModuleDict(
            {name: nn.Sequential(Mlp(_HEAD_WIDTH), nn.Linear(WIDTH, size)) for name, size in learned.items()}
        )
        self.register_buffer("history", torch.arange(rows - STEPS, rows))
        self.register_buffer("pad", torch.zeros(1, sizes["pad"]))

    def forward(
        self, img: Tensor, big_img: Tensor, features: Tensor, desire: Tensor, traffic: Tensor, action_t: Tensor
    ) -> Tensor:
        frame = self.vision(self.pixels(img, big_img)).flatten(2).transpose(1, 2)
        steps = torch.cat([features.unflatten(2, (_FRAME_TOKENS, WIDTH)), frame[:, None]], 1)
        tokens = steps[:, self.history].flatten(1, 2)
        sources = dict.fromkeys(self.heads, frame.mean(1))
        for names, policy in zip(_BRANCHES, self.policies, strict=True):
            sources |= dict.fromkeys(names, policy(tokens, desire, traffic, action_t))
        heads = {name: head(sources[name]) for name, head in self.heads.items()}
        heads |= {"hidden_state": frame.flatten(1), "pad": self.pad}
        return torch.cat([heads[name] for name in self.names], 1)
