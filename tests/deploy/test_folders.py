"""Setting a deployment up, with no process running."""

import json
import os

import numpy as np
import pytest

from fedpriv import InputError
from fedpriv.data.origin import ReadOptions
from fedpriv.data.vocabulary import Vocabulary
from fedpriv.deploy.device import local_data
from fedpriv.deploy.device.folder import DeviceFolder
from fedpriv.deploy.device.own_data import OwnData
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.deploy.server.running import scoring_data
from fedpriv.nextword.shape import ModelShape
from fedpriv.privacy.clipping import Clipping
from fedpriv.runs.store.manifest import Manifest
from fedpriv.runs.tasks.text.lstm_shape import describe_model
from fedpriv.training.hooks.spec import NO_HOOKS
from fedpriv.training.recipe import Recipe

SHAPE = ModelShape(vocabulary=5, embedding=4, state=4, unroll=3, input_scale=1)


@pytest.fixture
def deploy(cli):
    before = os.umask(0)
    assert cli("deploy", "init", "server", "--host", "Example.org")[0] == 0
    for name in ("a", "b"):
        assert cli("deploy", "join", name, "server/invitation.json")[0] == 0
    assert cli("deploy", "enrol", "server", "ann", "a/device.pub")[0] == 0
    os.umask(before)
    return lambda line: cli("deploy", *line.split())


def test_secrets_are_their_owners_alone_and_keys_stay_where_they_were_made(deploy, tmp_path):
    secrets = [*tmp_path.glob("*/secrets"), *tmp_path.glob("*/secrets/*")]
    assert len(secrets) > 10
    assert not [path for path in secrets if path.stat().st_mode & 0o077]
    private = [p for p in tmp_path.rglob("*") if p.is_file() and b"PRIVATE KEY" in p.read_bytes()]
    assert sorted(path.name for path in private) == ["ca.key", *["device.key"] * 2, "server.key"]
    assert set(private) <= set(secrets)


def test_a_revoked_device_leaves_the_roster_and_its_name_can_return_as_the_same_user(
    deploy, tmp_path
):
    server = ServerFolder(tmp_path / "server")
    (user,) = server.node_keys()
    assert deploy("revoke server ann")[0] == 0
    assert server.node_keys() == {}
    assert "was revoked" in deploy("enrol server ann a/device.pub")[2]
    assert "use 'ann'" in deploy("enrol server ANN b/device.pub")[2]
    key = (tmp_path / "b/device.pub").read_text().strip()
    (tmp_path / "mailed.pub").write_text(f"{key} my phone\r\n", "utf-16")
    assert (
        deploy("enrol server ann mailed.pub")[0] == deploy("enrol server ann b/device.pub")[0] == 0
    )
    assert list(server.node_keys()) == [user]
    facts = json.loads(deploy("status server --json")[1])
    assert facts == {
        "running": False,
        "state": "stopped",
        "address": "example.org:8443",
        "run": None,
        "helper": None,
        "devices": {"ann": False},
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("init server --host x", "already holds files"),
        ("init new --host https://x/", "name or an IP address"),
        ("init new --host x --listen 0.0.0.0;include", "IP address"),
        ("init new --host x --port 70000", "65,535"),
        ("join new a/device.pub", "invitation.json"),
        ("enrol server bob a/device.pub", "one device is one user"),
        ("enrol server ann b/device.pub", "has another key"),
        ("enrol server Ann b/device.pub", "second user beside 'ann'"),
        ("enrol server \uff41\uff4e\uff4e b/device.pub", "second user beside 'ann'"),
        ("enrol server bob b/secrets/device.key", "must stay on its device"),
        ("enrol server bob server/invitation.json", "not a device.pub"),
        ("revoke server bob", "No device is enrolled as"),
        ("run server", "not running"),
        ("run a", "fedpriv deploy init"),
        ("device a", "--data"),
        ("device a --data absent.txt", "matches no file"),
        ("status .", "no server's or device's"),
        ("demo --devices 0", "--devices"),
    ],
)
def test_mistakes_are_explained_and_change_nothing(deploy, tmp_path, line, cause):
    status, _, err = deploy(line)
    assert (status, cause in err) == (2, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "server"]
    assert list(ServerFolder(tmp_path / "server").roster().devices) == ["ann"]


def test_an_old_roster_with_one_name_in_two_spellings_opens_and_is_warned_of(deploy, tmp_path):
    with (server := ServerFolder(tmp_path / "server")).changing_roster() as roster:
        roster.devices["Ann"] = (tmp_path / "b/device.pub").read_text().strip()
    assert deploy("enrol server Ann b/device.pub")[0] == 0
    assert len(server.node_keys()) == 2
    assert "'ann', 'Ann' are enrolled as different users" in deploy("run server")[2]


def test_a_deadline_that_devices_would_miss_is_warned_of(deploy):
    assert "many will miss a --deadline of 2" in deploy("run server --deadline 2")[2]


@pytest.mark.parametrize(
    ("settings", "name"),
    [({"data": []}, "Chit-Chat"), ({"data": ["a.csv"]}, "a.csv"), ({"task": "my:task"}, "my:task")],
)
def test_a_run_can_name_the_data_that_it_scores_on(settings, name):
    assert name in scoring_data(Manifest(settings=settings, own_task=False))


def test_a_device_enforces_the_limits_from_its_own_record(deploy, tmp_path):
    def admits(step, mechanism="m", **limits):
        ftrl = {"id": mechanism, "step": step, "min_separation": 3, "max_participations": 2}
        try:
            DeviceFolder(tmp_path / "a").admit(ftrl | limits)  # as after a restart
        except InputError:
            return False
        return True

    assert [admits(step) for step in (1, 1, 3, 0, 4, 9)] == [True, True, False, False, True, False]
    assert not admits(20, max_participations=9)
    assert admits(0, "another")
    (tmp_path / "a/secrets/participation.json").write_text("{")
    assert not admits(0, "a third")


def local(tmp_path, *paths, user=None, least=1, sampled_softmax=None):
    own = OwnData(paths=paths, options=ReadOptions(), user=user, cache=tmp_path / "cache")
    description = describe_model(SHAPE, Vocabulary(["a", "b"]), least, 100, sampled_softmax)
    return local_data.LocalData(own)(description, NO_HOOKS)


def test_all_plain_text_is_the_one_users_and_is_read_anew(tmp_path):
    for name in ("notes/one.txt", "notes/deep/two.md", "three.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text("a b, c")
    paths = (tmp_path / "notes", tmp_path / "three.txt")
    assert local(tmp_path, *paths).examples(0) == 9
    (tmp_path / "notes/one.txt").unlink()
    assert local(tmp_path, *paths).examples(0) == 6
    assert len([path for path in (tmp_path / "cache").iterdir() if path.is_dir()]) == 1
    with pytest.raises(InputError, match="at least 7 words"):
        local(tmp_path, *paths, least=7)


def test_other_peoples_rows_are_never_trained_on(tmp_path):
    (tmp_path / "chat.csv").write_text("sender,message\nme,a b\nfriend,b b b\nme,a\n")
    assert local(tmp_path, tmp_path / "chat.csv", user="me").examples(0) == 3
    (tmp_path / "friend.txt").write_text("b")
    with pytest.raises(InputError, match="only their files"):
        local(tmp_path, tmp_path / "friend.txt", user="me")
    with pytest.raises(InputError, match="2 authors"):
        local(tmp_path, tmp_path / "chat.csv")


@pytest.mark.parametrize("sampled_softmax", [None, 1])
def test_a_device_without_the_kernel_trains_alike(tmp_path, monkeypatch, sampled_softmax):
    (tmp_path / "own.txt").write_text("a c a a c")
    start = np.random.default_rng(0).normal(size=sum(SHAPE.layout.sizes)).astype(np.float32)
    recipe = Recipe(
        client_lr=1,
        batch_size=1,
        local_epochs=1,
        single_step=False,
        clipping=Clipping(9),
        clip_every_batch=False,
    )
    first = local(tmp_path, tmp_path / "own.txt", sampled_softmax=sampled_softmax)
    monkeypatch.setattr("fedpriv.deploy.device.described_models.available_builds", list)
    monkeypatch.setattr("fedpriv.nextword.task.available_builds", list)
    second = local(tmp_path, tmp_path / "own.txt", sampled_softmax=sampled_softmax)
    updates = [one.update(start, 0, recipe, np.random.default_rng(0)) for one in (first, second)]
    assert second.backend == "pytorch"
    full = local(tmp_path, tmp_path / "own.txt").update(start, 0, recipe, np.random.default_rng(0))
    assert np.allclose(updates[1], full) == (sampled_softmax is None)
    assert updates[0] == pytest.approx(updates[1], abs=1e-4)
