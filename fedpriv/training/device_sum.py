"""Clipping and summing updates on the device that made them.

`ClippedSum.admit` decides every factor, as it does for updates on the host. This file only takes
the norms and adds the multiples, both in float64.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import torch

from fedpriv.privacy.clipping import ClippedSum

_CPU_BLOCK, _GPU_BLOCK = 1 << 17, 1 << 25  # numbers widened to float64 at a time


def add_stacks(
    total: ClippedSum,
    stacks: Iterable[tuple[list[int], torch.Tensor]],
    weights: Mapping[int, float],
) -> None:
    """Add stacks of updates [users, parameters], which it may overwrite. One vector comes back.

    Assumes: each user is in at most one stack, and `total` is discarded if this raises.
    Guarantees: what `ClippedSum.add` does for each user.
    """
    on_device = None
    for users, updates in stacks:
        if total.clipping.bits is not None:  # exact noise has its one rule, on the host
            for user, update in zip(users, updates.cpu().numpy(), strict=True):
                total.add(update, weights[user])
        elif updates.shape == (len(users), len(total.total)):
            if on_device is None:
                on_device = updates.new_zeros(len(total.total), dtype=torch.float64)
            _add(total, on_device, updates, [weights[user] for user in users])
        del updates  # or it would take up memory while the next chunk trains
    if on_device is not None:
        total.total += on_device.cpu().numpy()


def _add(
    total: ClippedSum, on_device: torch.Tensor, updates: torch.Tensor, weights: list[float]
) -> None:
    width = max((_CPU_BLOCK if updates.is_cpu else _GPU_BLOCK) // len(updates), 1)
    parts = [part for part, _ in total.clipping.bounds(total.sizes)]
    norms = torch.stack([_norms(updates[:, part], width) for part in parts], dim=1)
    factors = np.zeros(norms.shape)
    for row, own_norms in enumerate(norms.cpu().tolist()):
        if (admitted := total.admit(own_norms, weights[row])) is None:
            updates[row].zero_()  # a factor of 0 is not enough, since 0 * NaN is NaN
        else:
            factors[row] = admitted
    by_part = torch.from_numpy(factors.T.copy()).to(updates.device)
    for part, scales in zip(parts, by_part, strict=True):
        blocks = updates[:, part].split(width, dim=1)
        for target, block in zip(on_device[part].split(width), blocks, strict=True):
            target.addmv_(block.double().T, scales)


def _norms(rows: torch.Tensor, width: int) -> torch.Tensor:
    by_block = [block.double().norm(dim=1) for block in rows.split(width, dim=1)]
    norms: torch.Tensor = torch.stack(by_block).norm(dim=0)
    return norms
