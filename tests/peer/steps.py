"""Training steps as kiln takes them with optimizer=adamw, weight_decay=0.1 and clip=1."""

from collections.abc import Callable
from typing import Any

import torch


def adamw_losses(model: Any, loss_of: Callable[[], Any], steps: int, lr: float) -> list[float]:
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": rate}
        for decays, rate in [(True, 0.1), (False, 0.0)]
    ]
    optimizer, losses = torch.optim.AdamW(groups, lr), []
    for _ in range(steps):
        loss = loss_of()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
