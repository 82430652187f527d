import json
import os
import signal
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fedpriv

PROJECT = Path(__file__).parents[2]
SIMULATE = [sys.executable, "-m", "fedpriv", "simulate"]
LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def assert_same_run(first, second):
    models = [load_file(folder / "model.safetensors") for folder in (first, second)]
    torch.testing.assert_close(*models, atol=1e-5, rtol=0)
    cohorts = [
        [
            json.loads(line)["nonprivate_cohort"]
            for line in lines(folder / "nonprivate_diagnostics.jsonl")
        ]
        for folder in (first, second)
    ]
    assert cohorts[0] == cohorts[1] != []


def test_the_number_of_workers_changes_only_rounding(tiny, tmp_path):
    for workers in (0, 1, 2):
        settings = tiny | {"workers": workers, "batch_size": 2, "out": tmp_path / str(workers)}
        fedpriv.simulate(**settings, seed=3, diagnostics=True)
        assert_same_run(tmp_path / "0", tmp_path / str(workers))


def test_a_run_stays_on_loopback_and_leaves_no_process(processes, tiny, flags):
    out, addresses = processes.run_traced(*SIMULATE, *flags(tiny | {"workers": 2}), "--json")
    assert json.loads(out)["rounds"] == 4
    assert "127.0.0.1" in addresses
    assert addresses <= LOOPBACK
    assert not processes.alive()


def test_under_uv_run_ray_zips_no_folder(processes, tiny, flags):
    out = processes.run_under_uv("simulate", *flags(tiny | {"workers": 1}), "--json")
    assert json.loads(out)["rounds"] == 4


def test_flwr_run_trains_the_same_model_and_stays_on_loopback(processes, tiny, tmp_path):
    settings = tiny | {"seed": 3, "diagnostics": True}
    (tmp_path / "run.toml").write_text(
        "".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items())
    )
    launcher = PROJECT / "server" / "run_local.py"
    _, addresses = processes.run_traced(sys.executable, launcher, "run.toml", "--out", "flower")
    fedpriv.simulate(**settings, out=tmp_path / "ours")
    assert_same_run(tmp_path / "ours", tmp_path / "flower")
    assert addresses <= LOOPBACK
    assert not processes.alive()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_no_process_and_resumes(processes, tiny, flags, tmp_path, stop):
    settings = tiny | {"workers": 2, "rounds": 300, "eval_every": 1000, "out": "run"}
    # Tests that a shell started in the background ignore Ctrl-C, and so would their children.
    process = processes.start("env", "--default-signal=INT", *SIMULATE, *flags(settings))
    metrics = tmp_path / "run" / "metrics.jsonl"
    processes.wait_until(lambda: len(lines(metrics)) >= 3)
    assert len(processes.alive()) > 4
    # A terminal sends Ctrl-C to the whole group; kill -9 reaches the main process alone.
    (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
    _, err = process.communicate(timeout=120)
    if stop == signal.SIGINT:
        assert (process.returncode, "--resume" in err, "Traceback" in err) == (130, True, False)
    processes.wait_until(lambda: not processes.alive(), seconds=90)
    released = lines(metrics)
    assert len(released) < 300

    run = fedpriv.simulate(out=tmp_path / "run", resume=True, workers=0)
    assert lines(metrics)[: len(released)] == released
    assert [line["round"] for line in run.history] == list(range(1, 301))
    assert len(run.ledger) in (300, 301)


def test_a_scripts_own_model_runs_on_workers_even_if_one_user_kills_them(processes, tmp_path):
    script = """
        import os, torch, fedpriv

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(3))

        def loss(net, batch):
            if batch[0] == 2:
                os._exit(1)
            return -net.weight[batch[0]]

        task = fedpriv.Task(model=Net, data=[torch.tensor([user]) for user in range(3)], loss=loss)
        run = fedpriv.simulate(
            task, rounds=1, users_per_round=3, client_lr=0.3, noise_multiplier=0, workers=2
        )
        print(run.model.weight.tolist())
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    out = processes.run(sys.executable, "script.py")
    assert json.loads(out.splitlines()[-1]) == pytest.approx([0.1, 0.1, 0])
    assert "worker died" not in out  # Ray's notice would show that the user was sampled


def test_the_default_run_learns_from_real_users_within_its_budget(processes):
    facts = json.loads(processes.run(*SIMULATE, "--json", "--seed=0"))
    assert facts["users"] > 1000
    assert facts["epsilon"] <= 8
    assert facts["delta"] <= 1 / facts["users"]
    assert facts["top1"] >= 2 * facts["baseline_top1"] > 0.08


def test_a_comparison_starts_its_workers_once_and_gives_each_run_its_own_trainer(
    processes, tiny, flags, tmp_path
):
    (tmp_path / "sweep.toml").write_text("[sweep]\nstate_size = [12, 20]")
    settings = {name: value for name, value in tiny.items() if name != "state_size"} | {"seed": 0}
    script = (
        "import fedpriv.federation.workers.ray_grid as grid, fedpriv.cli.main as cli\n"
        "start = grid.RayGrid._start\n"
        "grid.RayGrid._start = lambda *a: (start(*a), open('started', 'a').write('x'))\n"
        "cli.main()"
    )
    options = flags(settings | {"workers": 2, "seeds": 1, "out": "out"})
    processes.run(sys.executable, "-c", script, "compare", "sweep.toml", *options, "--no-baseline")
    assert (tmp_path / "started").read_text() == "xx"
    (second,) = tmp_path.glob("out/runs/002*/model.safetensors")
    expected = fedpriv.simulate(**settings, state_size=20).model.state_dict()
    torch.testing.assert_close(load_file(second), expected, atol=1e-3, rtol=0)
    processes.wait_until(lambda: not processes.alive(), 30)
