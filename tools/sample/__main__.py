"""Trains on freshly rendered roads, and writes the model."""

import argparse
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils.data import DataLoader

from tools.sample import network as n
from tools.sample.data import DISTANCES_M, Batch, Roads, render
from tools.sample.export import export

FRESH, FRESH_EVERY, BATCH, POOL = 128, 4, 128, 16384
"""Rendering costs more than learning, so roads are added to a pool now and then, and each step samples the pool."""
PEAK_RATE = 2e-3

# A road looks much the same with its planes out of order, so the model is taught to say whether they are.
# That is what lets a test of the model catch such a fault in the warp.
WRONG_ORDERS = ((0, 2, 1, 3, 4, 5), (0, 1, 2, 3, 5, 4))
DISORDERED = 8


class Objective:
    def __init__(self, device: torch.device) -> None:
        def tensor(values: object) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device)

        self._weights, self._bias = map(tensor, n.line_basis(np.array(DISTANCES_M)))
        self._care = (
            tensor([0.2, 1.5, 1.5, 0.2, 0.04, 0.04])[:, None, None] * tensor([1, 1, 1, 1.3, 2, 0.3, 0.05])[:, None]
        )

    def __call__(self, code: Tensor, batch: Batch) -> dict[str, Tensor]:
        in_order = (torch.arange(len(code), device=code.device) >= DISORDERED).float()
        order = functional.binary_cross_entropy_with_logits(n.LOGIT_GAIN * code[:, n.IN_ORDER], in_order)
        code, batch = code[DISORDERED:], Batch(*(part[DISORDERED:] for part in batch))

        painted, lead = batch.present[:, 1, None, None, None], batch.present[:, 4]
        errors = (torch.tensordot(code, self._weights, 1) + self._bias - batch.lines).abs()
        lead_x = code[:, n.LEAD_LOG_X] - (batch.lead[:, 0] / n.USUAL_LEAD_M).log()
        direction = torch.stack([code[:, n.BEND.start], code[:, n.SLOPE]], 1) - n.REACH_M * batch.direction
        presence = functional.binary_cross_entropy_with_logits(n.LOGIT_GAIN * code[:, n.LOGITS], batch.present)
        return {
            "lines": 5 * (errors * self._care * painted.clip(min=0.1)).mean(),
            "presence": 0.5 * presence,
            "order": 0.3 * order,
            "lead_x": 2 * (lead * lead_x.abs()).sum() / lead.sum().clip(min=1),
            "lead_y": 0.1 * (lead * (code[:, n.LEAD_Y] - batch.lead[:, 1]).abs()).sum() / lead.sum().clip(min=1),
            "direction": 0.2 * direction.abs().mean(),
        }


def as_graph(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """The network is so small that launching its kernels one by one would take most of the time."""
    if device.type != "cuda":
        return step
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        step()
    return graph.replay


@functools.cache
def renderer(device: torch.device) -> Callable[..., Tensor]:
    example = [torch.from_numpy(part).to(device) for part in Roads(0, 1, FRESH)[0][:4]]
    traced = make_fx(render)(*example)
    return torch.compile(traced) if device.type == "cuda" else traced


def train(steps: int, seed: int, device: torch.device) -> n.Network:
    torch.manual_seed(seed)
    network, objective = n.Network().to(device, memory_format=torch.channels_last), Objective(device)
    rate, filled, losses = torch.zeros((), device=device), torch.zeros((), device=device), {}
    optimiser = torch.optim.AdamW(network.parameters(), rate, weight_decay=0.02, fused=True, capturable=rate.is_cuda)
    orders = torch.tensor(WRONG_ORDERS * (DISORDERED // len(WRONG_ORDERS)), device=device)
    orders = torch.cat([orders, orders + 6], 1)[..., None, None]

    def learn() -> None:
        chosen = (torch.rand(BATCH, device=device) * filled).long().clip(max=size - 1)
        batch = Batch(*(stored[chosen] for stored in pool))
        batch.images[:DISORDERED] = batch.images[:DISORDERED].take_along_dim(orders, 1)
        parts = objective(network(batch.images), batch)
        optimiser.zero_grad()
        sum(parts.values()).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 2)
        optimiser.step()
        losses.update({name: part.detach() for name, part in parts.items()})

    rounds, start = steps // FRESH_EVERY, time.monotonic()
    size = min(POOL, FRESH * rounds)
    for done, parts in enumerate(DataLoader(Roads(seed, rounds, FRESH), None, num_workers=min(os.cpu_count(), 10))):
        parts = [part.to(device) for part in parts]
        fresh = Batch(renderer(device)(*parts[:4]), *parts[4:])
        if not done:
            pool = Batch(*(part.new_zeros(size, *part.shape[1:]) for part in fresh))
        for stored, part in zip(pool, fresh, strict=True):
            stored[FRESH * done % size :][:FRESH] = part
        filled.fill_(min(size, FRESH * (done + 1)))
        if not done:
            step = as_graph(learn, device)
        rate.fill_(PEAK_RATE * min((done + 1) / (0.04 * rounds), (1 - done / rounds) / 0.8, 1))
        for _ in range(FRESH_EVERY):
            step()
        if (done + 1) % max(rounds // 20, 1) == 0:
            print(f"{time.monotonic() - start:4.0f} s", *(f"{name} {loss:.3f}" for name, loss in losses.items()))
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("daemon/modeld/models/sample.onnx"))
    parser.add_argument("--steps", type=int, default=44000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    network = train(arguments.steps, arguments.seed, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    weights = {name: value.cpu().numpy() for name, value in network.state_dict().items()}
    onnx.save(export(weights, arguments.seed), arguments.out)


if __name__ == "__main__":
    main()
