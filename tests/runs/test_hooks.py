"""A researcher's own algorithm: it does what it says, and cannot weaken the guarantee."""

import copy
import functools
import json
import sys
import threading
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fedpriv
from fedpriv.federation.workers.shipping import pack
from fedpriv.privacy.clipping import Clipping
from fedpriv.runs.config.algorithm import hooks_of
from fedpriv.runs.config.settings import Settings
from fedpriv.training.cohort import sum_updates
from fedpriv.training.recipe import Recipe

pytestmark = pytest.mark.usefixtures("blank_figures")

QUICK = {"workers": 0, "quiet": True, "seed": 0, "accountant": "rdp", "rounds": 3}
EXACT = QUICK | {"noise_multiplier": 0, "clipping": "none", "users_per_round": 4}
RECIPE = Recipe(
    client_lr=0.1,
    batch_size=None,
    local_epochs=3,
    single_step=False,
    clipping=Clipping(1.0),
    clip_every_batch=False,
)
SEEN, RANGE, STEPS = [], {"top": 0.0}, 1


def weights(run):
    return torch.cat([parameter.detach().flatten() for parameter in run.model.parameters()])


def trainer_for(task, backend="auto", model=None, **hooks):
    model = model or task.model()
    return task.trainer_with(hooks_of(Settings.from_flat(hooks).training), model, backend)


def update_of(trainer, user=0, recipe=RECIPE):
    return trainer.update(np.zeros(3, np.float32), user, recipe, np.random.default_rng(0))


def summed(trainer, users):
    start = np.zeros(3, np.float32)
    return sum_updates(trainer, start, [2, 1], users, RECIPE, weight_cap=None, local_seed=0).total


def sgd(model, batches, loss, rate=0.1):
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for batch in batches:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()


def blow_up(model, batches, loss):
    model.weight = nn.Parameter(torch.full((1, 2), 1e30))


def growing(update):
    SEEN.append(1)
    return update * len(SEEN)


def growing_late(update):
    SEEN.append(1)
    return update * (1 if len(SEEN) < 3 else 100)


@torch.no_grad()
def growing_under_a_decorator(update, seen=[]):  # noqa: B006
    seen.append(1)
    return update * len(seen)


class Growing:
    calls = 0

    def __call__(self, update):
        self.calls += 1
        return update * self.calls


class FirstMask:
    mask = None

    def __call__(self, update):
        if FirstMask.mask is None:
            FirstMask.mask = update > 0
        return update * FirstMask.mask


class RunningRange:
    def quantize(self, update):
        RANGE["top"] = max(RANGE["top"], float(update.abs().max()))
        return (update / RANGE["top"] * 32767).round() / 32767 * RANGE["top"]


class RandomDirection:
    def __init__(self):
        self.generators = np.random.default_rng(0), torch.Generator().manual_seed(0)

    def __call__(self, update):
        first, second = self.generators
        return torch.tensor([first.random(), torch.rand((), generator=second), 0]) / 2


@functools.cache
def cached_list():
    return []


def growing_in_a_cache(update):
    cached_list().append(1)
    return update * len(cached_list())


def two_steps(model, batches, loss):
    global STEPS
    sgd(model, [batches[0], batches[1]], loss)
    STEPS = 2


def per_step(update):
    return update / STEPS


def growing_closure():
    total = torch.zeros(())
    return lambda update: update * total.add_(1)


@pytest.mark.parametrize(
    "hook",
    [
        {"local_update": sgd},
        {"client_optimizer": partial(torch.optim.SGD, lr=0.1)},
        {"update_transform": lambda update: update.numpy()},
        {"server_optimizer": partial(torch.optim.SGD, lr=1.0)},
    ],
)
def test_a_hook_that_does_the_usual_gives_the_usual_model(regression, hook):
    settings = EXACT | {"batch_size": 3, "local_epochs": 2}
    usual, hooked = (fedpriv.simulate(regression(), **settings | more) for more in ({}, hook))
    assert weights(hooked).tolist() == pytest.approx(weights(usual).tolist(), abs=1e-6)


@pytest.mark.parametrize(
    ("hook", "build"),
    [
        ("adam", partial(torch.optim.Adam, lr=0.1)),
        ("momentum", partial(torch.optim.SGD, lr=0.1, momentum=0.9)),
        (partial(torch.optim.LBFGS, max_iter=2), partial(torch.optim.LBFGS, max_iter=2)),
    ],
)
@pytest.mark.parametrize("penalty", [0.0, 2.0])
def test_a_client_optimizer_minimises_the_loss_with_fedproxs_term(regression, hook, build, penalty):
    task, model = regression(), nn.Linear(2, 1)
    nn.utils.vector_to_parameters(torch.zeros(3), model.parameters())
    optimizer = build(model.parameters())

    def objective():
        optimizer.zero_grad()
        squares = sum(parameter.square().sum() for parameter in model.parameters())
        (total := task.loss(model, task.data[0]) + penalty / 2 * squares).backward()
        return total

    for _ in range(3):
        optimizer.step(objective)
    trainer, recipe = (
        trainer_for(task, client_optimizer=hook),
        Recipe(**vars(RECIPE) | {"l2_penalty": penalty}),
    )
    update_of(trainer, user=1)  # which must leave no moments behind
    expected = nn.utils.parameters_to_vector(model.parameters()).tolist()
    assert update_of(trainer, recipe=recipe) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "hook",
    [
        {"update_transform": lambda update: update * 1e30},
        {"local_update": blow_up},
        {"client_optimizer": partial(torch.optim.Adam, lr=1e6)},
    ],
)
def test_no_hook_lets_one_user_move_the_sum_further_than_the_clip_norm(regression, hook):
    trainer = trainer_for(regression(), **hook)
    moved = np.linalg.norm(summed(trainer, [0, 1, 2]) - summed(trainer, [1, 2]))
    assert 0.999 < moved <= 1


@pytest.mark.parametrize("backend", ["pytorch", "batched"])
@pytest.mark.parametrize(
    "hook",
    [
        growing,
        growing_late,
        growing_under_a_decorator,
        growing_in_a_cache,
        Growing(),
        growing_closure(),
    ],
)
def test_every_user_gets_a_fresh_copy_of_a_hook(regression, hook, backend):
    hooked = trainer_for(regression(), backend, update_transform=hook)
    assert hooked.backend.startswith(backend)
    assert summed(hooked, range(6)) == pytest.approx(
        summed(trainer_for(regression()), range(6)), abs=1e-5
    )
    assert SEEN == []


@pytest.mark.parametrize("backend", ["pytorch", "batched"])
def test_a_transforms_random_numbers_and_failures_are_each_users_own(regression, backend):
    def transform(update):
        return update[:1] if update[2] < 0 else torch.rand_like(update)

    trainer = trainer_for(regression(), backend, update_transform=transform)
    alone = [summed(trainer, [user]) for user in range(8)]
    assert 2 < len({tuple(update) for update in alone}) < 8
    assert summed(trainer, range(8)) == pytest.approx(sum(alone))


def test_a_hooks_own_generators_draw_other_numbers_for_every_user(regression):
    trainer = trainer_for(regression(), update_transform=RandomDirection())
    assert (summed(trainer, [0])[:2] != summed(trainer, [1])[:2]).all()


def test_one_user_cannot_leave_pytorchs_defaults_changed_for_the_next(regression):
    def careless(model, batches, loss):
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        raise ValueError

    summed(trainer_for(regression(), local_update=careless), [0])
    assert (torch.get_default_dtype(), torch.is_grad_enabled()) == (torch.float32, True)


def test_one_users_hooks_share_their_globals_and_may_need_several_batches(regression):
    settings = EXACT | {"batch_size": 4, "rounds": 1}
    hooked = fedpriv.simulate(
        regression(), **settings, local_update=two_steps, update_transform=per_step
    )
    halved = fedpriv.simulate(regression(), **settings, server_lr=0.5)
    assert weights(hooked).tolist() == pytest.approx(weights(halved).tolist(), abs=1e-6)


def test_a_worker_gets_a_hooks_globals_as_they_are_now(regression, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules[__name__], "STEPS", 4)
        packed = pack(trainer_for(regression(), update_transform=per_step), None, portable=False)
    assert update_of(packed.open()) == pytest.approx(update_of(trainer_for(regression())) / 4)


def test_an_object_that_would_remember_its_calls_gets_a_warning(regression):
    with pytest.warns(UserWarning, match="will remember nothing"):
        fedpriv.simulate(regression(), **EXACT, update_transform=Growing())
    with warnings.catch_warnings(action="error", category=UserWarning):
        fedpriv.simulate(regression(), **EXACT, update_transform=RandomDirection())


def test_a_16_bit_models_rounding_is_no_part_of_a_local_update(regression):
    trainer = trainer_for(
        regression(), model=nn.Linear(2, 1).bfloat16(), local_update=lambda *_: None
    )
    start = np.full(3, 0.1234567, np.float32)
    assert trainer.update(start, 0, RECIPE, np.random.default_rng(0)).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        ({"update_transform": FirstMask()}, "writes to 'mask' through FirstMask"),
        ({"update_transform": FirstMask()}, "restart Python"),  # the mask now stays as it is
        ({"update_transform": RunningRange().quantize}, "writes to 'RANGE'"),
        ({"local_update": lambda model, *_: copy.deepcopy(model).state_dict()}, "its weights"),
        ({"update_transform": growing}, "carries over between users"),
        ({"update_transform": growing_closure()}, "carries over between users"),
        (
            {"update_transform": lambda u: u[:2]},
            r"shape \(2,\) for .*`update_transform`.*same shape",
        ),
        ({"update_transform": lambda u: None}, "NoneType"),
        ({"update_transform": lambda u: u / 0}, "not finite"),
        ({"update_transform": partial(print, file=threading.Lock())}, "cannot be copied"),
        ({"update_transform": "keep_largest"}, "file.py:name"),
        ({"update_transform": "math:pi"}, "name a function"),
        ({"update_transform": "no_such_module:f"}, "cannot be loaded"),
        ({"local_update": lambda model: None}, r"must take \(model, batches, loss\)"),
        ({"local_update": lambda *_: nn.Linear(2, 1)}, "another model"),
        ({"local_update": sgd, "l2_penalty": 1}, "`l2_penalty` would have no effect"),
        ({"client_optimizer": lambda parameters: "adam"}, "torch.optim.Optimizer"),
        ({"client_optimizer": "rmsprop"}, "sgd, momentum, adam, or give a function"),
        ({"server_optimizer": torch.optim.LBFGS}, "`server_optimizer` fails"),
    ],
)
def test_a_bad_hook_is_refused_before_any_charge(regression, tmp_path, hook, message):
    ledger = tmp_path / "ledger.jsonl"
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.simulate(regression(), **QUICK | hook, ledger=ledger, out=tmp_path / "run")
    assert len(fedpriv.Ledger(ledger)) == 0
    assert not (tmp_path / "run").exists()


def test_a_rate_that_a_function_would_ignore_gets_a_warning(regression):
    with pytest.warns(UserWarning, match="`client_lr` has no effect with this `local_update`"):
        fedpriv.simulate(regression(), **EXACT, local_update=sgd, client_lr=3)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.1)


@pytest.mark.parametrize("server", ["yogi", adamw])
def test_a_resumed_run_takes_its_hooks_again_and_keeps_the_servers_state(
    regression, tmp_path, crash_before_round, server
):
    hooks = {"server_optimizer": server, "update_transform": torch.sign}
    settings = QUICK | hooks | {"noise_multiplier": 1, "users_per_round": 5}
    whole = fedpriv.simulate(regression(), **settings)
    assert crash_before_round(3, lambda: fedpriv.simulate(regression(), **settings, out=tmp_path))
    resume = partial(fedpriv.simulate, regression(), out=tmp_path, resume=True, workers=0)
    with pytest.raises(fedpriv.InputError, match=r"<sign>.*Give it again"):
        resume(server_optimizer=server)
    with pytest.raises(fedpriv.InputError, match="cannot change"):
        resume(server_optimizer=server, update_transform=torch.abs)
    resumed = resume(**hooks)
    assert weights(resumed).tolist() == weights(whole).tolist()
    assert "hooks" in resumed.ledger.caveats()


def test_another_optimizer_of_the_same_name_cannot_take_over_the_state(
    regression, tmp_path, crash_before_round
):
    run = partial(fedpriv.simulate, regression(), **EXACT, out=tmp_path)
    assert crash_before_round(2, lambda: run(server_optimizer=lambda p: torch.optim.SGD(p)))
    with pytest.raises(fedpriv.InputError, match="stored state is SGD's"):
        run(server_optimizer=lambda p: torch.optim.Adam(p), resume=True)
    assert len(fedpriv.Ledger(tmp_path / "ledger.jsonl")) == 1


def test_the_kernel_runs_a_transform_and_steps_aside_for_an_optimizer(cli, tiny, flags, tmp_path):
    (tmp_path / "my_halving.py").write_text("def halve(update):\n    return update / 2\n")
    command = ["simulate", *flags(tiny | {"rounds": 1}), "--json"]
    usual = json.loads(cli(*command)[1])["backend"]
    assert (
        json.loads(cli(*command, "--update-transform=my_halving.py:halve")[1])["backend"] == usual
    )
    _, out, err = cli(*command, "--client-optimizer=adam", "--backend=batched")
    assert json.loads(out)["backend"] == "pytorch"
    assert "batched-cpu backend cannot run --client-optimizer" in err


def test_an_audit_from_python_finds_no_fault_with_a_hook_that_tries_to_exceed_the_bound(regression):
    task = regression(users=40, model=lambda: nn.Sequential(nn.Linear(2, 100), nn.Linear(100, 1)))
    found = fedpriv.audit(task, **QUICK, epsilon=2, update_transform=lambda update: 1e6 * update)
    assert (found["verdict"], found["rounds"]) == ("consistent", 3)


def test_the_experiments_ideas_are_compared_by_one_command(cli, tiny, flags):
    config = Path(__file__).parents[2] / "experiments/algorithms/compare.toml"
    small = flags(tiny | {"rounds": 1, "batch_size": 2, "seeds": 1, "seed": 0})
    runs = json.loads(cli("compare", config, *small, "--json")[1])["runs"]
    assert [run["variant"] for run in runs] == ["plain", "normalised", "top-k", "FedProx"]
    assert len({run["metrics"]["perplexity"] for run in runs}) == 4
    assert len({run["epsilon"] for run in runs}) == 1
