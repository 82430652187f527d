"""The examples in docs/, run as they are printed."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

import fedpriv
from fedpriv.data.compression import zstd
from fedpriv.runs.output import per_user_plot, plot

DOCS = Path(__file__).parents[2] / "docs"

STOCK_CLIENTS = """
import os, pathlib, tempfile
from fedpriv.federation.workers.offline import offline_environment

home = tempfile.TemporaryDirectory()
os.environ.update(offline_environment(pathlib.Path(home.name)))

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.simulation import run_simulation
from example import app

client = ClientApp()

@client.train()
def train(message, context):
    pathlib.Path("trained").touch()
    arrays = ArrayRecord([array + 1 for array in message.content["arrays"].to_numpy_ndarrays()])
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 5})})
    return Message(content, reply_to=message)

ray = {"address": "local", "num_cpus": 2}
run_simulation(app, client, num_supernodes=20, backend_config={"init_args": ray})
"""


def example(page, heading, language="python"):
    section = (DOCS / page).read_text().partition(f"## {heading}\n")[2]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


def run_cells(page):
    """Run a page's Python blocks in order, in this process, and return their variables."""
    names = {"__name__": "example"}
    for cell in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
        exec(cell, names)
    return names


def override(monkeypatch, name, **quicker):
    real = getattr(fedpriv, name)
    monkeypatch.setattr(fedpriv, name, lambda *task, **given: real(*task, **given | quicker))


@pytest.fixture
def in_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plot, "plot_run", lambda *_: b"")
    monkeypatch.setattr(per_user_plot, "plot_per_user", lambda *_: b"")


def test_the_notebook(in_process, tmp_path, monkeypatch):
    override(monkeypatch, "simulate", accountant="rdp", seed=0)
    override(monkeypatch, "compare", accountant="rdp", rounds=1)
    names = run_cells("notebook.md")
    assert 7.9 < names["run"].epsilon <= 8
    assert names["run"].metrics["accuracy"] > 0.7
    assert (tmp_path / "classifier/model.json").exists()
    assert "`validate` alone" in repr(names["comparison"])


def test_your_own_algorithm_on_generated_text(in_process, tiny, monkeypatch):
    override(monkeypatch, "compare", **tiny | {"noise_multiplier": None, "rounds": 1, "out": None})
    table = run_cells("algorithms.md")["comparison"].table
    assert len(table) >= 5
    assert len({row["epsilon"] for row in table}) == 1


def test_your_own_data(processes, corpus, tmp_path):
    rows = map(json.loads, corpus.read_text().splitlines())
    dump = "\n".join(json.dumps({"author": row["user"], "body": row["text"]}) for row in rows)
    (tmp_path / "RC_2015-01.zst").write_bytes(zstd.compress(dump.encode()))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    out = processes.run("sh", "-ec", example("data.md", "Example", "sh"), PATH=path)
    assert re.search(r"Users +60\n", out)
    assert re.search(r"Privacy +ε = 3\.99", out)


def test_the_tutorial_shows_what_its_generated_text_gives(processes):
    processes.run(sys.executable, "-c", example("tutorial.md", "Your own data"))
    out = processes.run(sys.executable, "-m", "fedpriv", "data", "messages.csv")
    assert out == example("tutorial.md", "Check how the file is read", "text")


def test_your_own_model(processes):
    out = processes.run(sys.executable, "-c", example("python.md", "Your own model"))
    epsilon, accuracy = map(float, out.split()[-2:])
    assert 3.9 < epsilon <= 4
    assert accuracy > 0.8


def test_your_own_flower_app_on_flowers_own_engine(processes, tmp_path):
    (tmp_path / "example.py").write_text(example("python.md", "Your own Flower app"))
    out = processes.run(sys.executable, "-c", STOCK_CLIENTS)
    plan = fedpriv.plan(users=20, users_per_round=5, noise_multiplier=1, rounds=3, delta=1e-3)
    assert float(re.search(r"(\S+) \[array", out)[1]) == pytest.approx(plan.epsilon)
    assert (tmp_path / "trained").exists()
    assert "3 × a round: sampling rate 0.25" in out
