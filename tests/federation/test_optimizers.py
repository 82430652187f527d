import numpy as np
import pytest
import torch

from fedpriv.federation.optimizers import ServerOptimizer

REFERENCES = {
    "plain": lambda weights: torch.optim.SGD([weights], lr=0.3),
    "momentum": lambda weights: torch.optim.SGD([weights], lr=0.3, momentum=0.8),
    "adam": lambda weights: torch.optim.Adam([weights], lr=0.3, betas=(0.8, 0.99)),
}


@pytest.mark.parametrize("kind", REFERENCES)
def test_server_optimizers_match_torchs_with_the_update_as_negative_gradient(kind):
    weights = torch.zeros(5, dtype=torch.float64)
    reference, ours, model = REFERENCES[kind](weights), ServerOptimizer(kind, 0.3, 0.8), np.zeros(5)
    state = {}
    for update in np.random.default_rng(0).normal(size=(6, 5)):
        weights.grad = torch.from_numpy(-update)
        reference.step()
        change, state = ours.step(update, state)
        model += change
    assert model == pytest.approx(weights.numpy())
