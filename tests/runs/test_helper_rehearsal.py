"""`helper` in simulations and plans, which rehearses the second server's noise."""

import json
import math

import pytest
import torch
from torch import nn

import fedpriv
from fedpriv.accounting.two_servers import against_outsiders

pytestmark = pytest.mark.usefixtures("blank_figures")
SIZE = {"users_per_round": 4, "rounds": 1, "noise_multiplier": 2, "delta": 1e-5}


@pytest.mark.filterwarnings("ignore:The update is zero")
def test_a_simulation_gets_both_servers_noise_at_one_servers_epsilon():
    def model():
        net = nn.Linear(40_000, 1, bias=False)
        nn.init.zeros_(net.weight)
        return net

    task = fedpriv.Task(model, [torch.zeros(1)] * 4, lambda net, _: 0 * net.weight.sum())
    step = {"server_optimizer": "plain", "server_lr": 1, "workers": 0, "seed": 0, **SIZE}
    alone = fedpriv.simulate(task, mechanism="ftrl", **step)
    helped = fedpriv.simulate(task, helper=True, **step)
    deviations = [run.model.weight.std().item() for run in (alone, helped)]
    assert deviations == pytest.approx([0.5, 0.5 * math.sqrt(2)], rel=0.02)
    assert helped.epsilon == alone.epsilon
    assert helped.statement().server_sees_updates


def test_a_plan_gives_epsilon_against_either_server_and_against_outsiders():
    helped = fedpriv.plan(users=4, helper=True, **SIZE)
    louder = SIZE | {"noise_multiplier": 2 * math.sqrt(2)}
    expected = [fedpriv.plan(users=4, mechanism="ftrl", **one).epsilon for one in (SIZE, louder)]
    assert [helped.epsilon, helped.outsiders_epsilon] == pytest.approx(expected)
    with pytest.raises(fedpriv.InputError, match="needs `mechanism` ftrl"):
        fedpriv.plan(users=4, helper=True, mechanism="banded", **SIZE)


def test_no_release_is_lost_when_two_multipliers_round_to_one():
    costs = {(1.0, 1.5 + ulps * 2**-52): 1 for ulps in range(9)}
    both = against_outsiders(costs)
    assert len(both) < len(costs)
    assert sum(both.values()) == sum(costs.values())


def test_the_options_for_a_launch_show_what_a_helper_adds(cli):
    command = ["plan", "--users=30", "--epsilon=4", "--mechanism=ftrl", "--accountant=rdp"]
    alone, helped = (json.loads(cli(*command, *more, "--json")[1]) for more in ([], ["--helper"]))
    pairs = zip(alone["options"], helped["options"], strict=True)
    ratios = [with_one["noise_in_model"] / without["noise_in_model"] for without, with_one in pairs]
    assert ratios == pytest.approx([math.sqrt(2)] * 2)
    assert "--helper --option" in cli(*command, "--helper")[1]
