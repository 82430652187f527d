import numpy as np
import pytest
import torch

import fedpriv
from fedpriv.federation.optimizer_choice import choose_optimizer

REFERENCES = {
    "plain": lambda weights: torch.optim.SGD(weights, lr=0.3),
    "momentum": lambda weights: torch.optim.SGD(weights, lr=0.3, momentum=0.8),
    "adam": lambda weights: torch.optim.Adam(weights, lr=0.3, betas=(0.8, 0.9), eps=0.1),
}
UPDATES = np.random.default_rng(0).normal(size=(6, 6))


def walk(optimizer, updates):
    model, state = np.ones(len(updates[0])), {}
    for update in updates:
        arrays = {"w": model.astype(np.float32).reshape(1, -1)}
        change, state = optimizer.step(np.array(update), arrays, state)
        model = model + change
    return model


def walk_in_torch(build):
    weights = torch.ones(1, 6)
    reference = build([weights])
    for update in UPDATES:
        weights.grad = -torch.tensor(update, dtype=torch.float32).reshape(1, -1)
        reference.step()
    return pytest.approx(weights[0].numpy(), abs=1e-5)


@pytest.mark.parametrize("kind", REFERENCES)
def test_server_optimizers_match_torchs_with_the_update_as_negative_gradient(kind):
    ours = choose_optimizer(kind, 0.3, 0.8, beta2=0.9, floor=0.1)
    assert walk(ours, UPDATES) == walk_in_torch(REFERENCES[kind])


@pytest.mark.parametrize(
    ("kind", "squares"),
    # The second moment starts at 3² = 9. The updates' squares are 16 and 4.
    [("adagrad", (9 + 16, 9 + 16 + 4)), ("yogi", (9 + 0.25 * 16, 9 + 0.25 * 16 - 0.25 * 4))],
)
def test_yogi_and_adagrad_follow_reddis_algorithm(kind, squares):
    ours = choose_optimizer(kind, 2.0, 0.5, beta2=0.75, floor=3.0)
    means = (0.5 * 4, 0.5 * 2 + 0.5 * 2)
    steps = [2 * mean / (square**0.5 + 3) for mean, square in zip(means, squares, strict=True)]
    assert walk(ours, [[4.0], [2.0]]) == pytest.approx([1 + sum(steps)])


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.NAdam])
def test_a_functions_optimizer_steps_through_its_stored_state_as_if_it_were_kept(kind):
    def build(weights):
        return kind(weights, lr=0.1, weight_decay=0.3)

    choose_optimizer(build).check({"w": np.ones(3, np.float32)}, {})
    assert walk(choose_optimizer(build), UPDATES) == walk_in_torch(build)


class Forgetful(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        for weights in self.param_groups[0]["params"]:
            weights.data -= weights.grad / self.steps


class Anchored(torch.optim.SGD):
    def __init__(self, weights):
        super().__init__(weights)
        self.first = weights[0].detach().clone()


def scheduled(weights):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := torch.optim.SGD(weights), 50)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return optimizer


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (Forgetful, "state_dict"),
        (Anchored, "state_dict"),
        (scheduled, "step hook"),
        (torch.optim.LBFGS, "closure"),
        (lambda weights: 3, "returned a int"),
        (lambda weights: torch.optim.SGD([torch.ones(1)]), "none of the parameters"),
        (lambda weights: torch.optim.SGD([{"params": weights, "extra": {1}}]), "keeps a set"),
    ],
)
def test_an_optimizer_that_a_checkpoint_could_not_continue_is_refused(build, message):
    with pytest.raises(fedpriv.InputError, match=message):
        choose_optimizer(build).check({"w": np.ones(3, np.float32)}, {})
