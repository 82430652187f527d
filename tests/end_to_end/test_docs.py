"""The examples in docs/, run as they are printed."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

import fedpriv
from fedpriv.data.compression import zstd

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
