"""Trains on freshly rendered roads, and writes the model."""

import argparse
import time
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

from tools.sample import network as n
from tools.sample.data import DISTANCES_M, Batch, random_batch
from tools.sample.export import export

FRESH, FRESH_EVERY, BATCH, POOL = 32, 4, 128, 32768
"""Rendering costs more than learning, so roads are added to a pool now and then, and each step samples the pool."""

# A road looks much the same with its planes out of order, so the model is taught to see no lines then.
# That is what lets a test of the model catch such a fault in the warp.
WRONG_ORDERS = ((0, 2, 1, 3, 4, 5), (0, 1, 2, 3, 5, 4), (3, 2, 1, 0, 4, 5), (1, 0, 3, 2, 4, 5))
DISORDERED = 8


class Objective:
    def __init__(self, device: torch.device) -> None:
        def tensor(values: object) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device)

        self._weights, self._bias = map(tensor, n.line_basis(np.array(DISTANCES_M)))
        self._care = tensor([0.3, 1, 1, 0.3, 0.08, 0.08])[:, None, None] * tensor([1, 1, 1, 1, 1, 0.3, 0.08])[:, None]

    def __call__(self, code: Tensor, batch: Batch) -> dict[str, Tensor]:
        seen = batch.present.clone()
        seen[:DISORDERED] = 0
        errors = (torch.tensordot(code, self._weights, 1) + self._bias - batch.lines)[DISORDERED:].abs()
        lead, leads = seen[:, 4], seen[:, 4].sum().clip(min=1)
        direction = code[:, [n.BEND.start, n.SLOPE]] - n.REACH_M * batch.direction
        return {
            "lines": 5 * (errors * self._care).mean(),
            "presence": 0.5 * functional.binary_cross_entropy_with_logits(n.LOGIT_GAIN * code[:, n.LOGITS], seen),
            "lead_x": 2
            * (lead * (code[:, n.LEAD_LOG_X] - (batch.lead[:, 0] / n.USUAL_LEAD_M).log()).abs()).sum()
            / leads,
            "lead_y": 0.1 * (lead * (code[:, n.LEAD_Y] - batch.lead[:, 1]).abs()).sum() / leads,
            "direction": 0.2 * direction[DISORDERED:].abs().mean(),
        }


def train(steps: int, seed: int, device: torch.device) -> n.Network:
    torch.manual_seed(seed)
    random, objective = np.random.default_rng(seed), Objective(device)
    network = n.Network().to(device, memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 2.5e-3, total_steps=steps, pct_start=0.08, final_div_factor=100
    )
    size, rendered, start = min(POOL, FRESH * steps), 0, time.monotonic()
    pool = Batch(*(part.new_empty(size, *part.shape[1:]) for part in random_batch(random, 1, device)))
    orders = torch.tensor(WRONG_ORDERS * (DISORDERED // len(WRONG_ORDERS)), device=device)
    orders = torch.cat([orders, orders + 6], 1)[..., None, None]

    for step in range(steps):
        if step % FRESH_EVERY == 0:
            for stored, fresh in zip(pool, random_batch(random, FRESH, device), strict=True):
                stored[rendered % size :][:FRESH] = fresh
            rendered += FRESH
        chosen = torch.randint(min(size, rendered), (BATCH,), device=device)
        batch = Batch(*(stored[chosen] for stored in pool))
        batch.images[:DISORDERED] = batch.images[:DISORDERED].take_along_dim(orders, 1)
        losses = objective(network(batch.images), batch)
        optimiser.zero_grad()
        sum(losses.values()).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 2)
        optimiser.step()
        schedule.step()
        if (step + 1) % max(steps // 20, 1) == 0:
            print(
                f"{step + 1:6} {time.monotonic() - start:4.0f} s",
                *(f"{name} {loss:.3f}" for name, loss in losses.items()),
            )
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("daemon/modeld/models/sample.onnx"))
    parser.add_argument("--steps", type=int, default=12000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    network = train(arguments.steps, arguments.seed, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    weights = {name: value.cpu().numpy() for name, value in network.state_dict().items()}
    onnx.save(export(weights, arguments.seed), arguments.out)


if __name__ == "__main__":
    main()
