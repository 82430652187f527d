"""Public data: before the private rounds, mixed into them, and never on both sides."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fedpriv
from fedpriv.data.holdout import user_key
from fedpriv.runs.config.groups import PublicSettings
from fedpriv.runs.public import rounds as public_rounds
from fedpriv.runs.public.rounds import PublicRounds
from fedpriv.runs.store.records import PUBLIC_LOSS, read_records

pytestmark = pytest.mark.usefixtures("blank_figures")

RUN = {"rounds": 2, "users_per_round": 10, "workers": 0, "accountant": "rdp", "quiet": True}
MODEL = {"vocabulary_size": 300, "embedding_size": 8, "state_size": 12, "workers": 0}
BOTH_SIDES = "both the public and the private data"


def pulled(private=(1.0, 0.0), public=(0.0, 1.0), size=2):
    """A task in which each user's update is client_lr times their side's vector."""

    def model():
        net = nn.Linear(size, 1, bias=False)
        nn.init.zeros_(net.weight)
        return net

    return fedpriv.Task(
        model,
        [torch.tensor([private]) for _ in range(10)],
        lambda net, batch: -(batch @ net.weight[0, :2]).mean(),
        public=[torch.tensor([public]) for _ in range(6)],
    )


def weights(run):
    return run.model.weight.detach().numpy()[0]


@pytest.fixture
def pretrain(cli, flags):
    def run(*arguments):
        status, out, error = cli("pretrain", *flags(MODEL), "--json", *arguments)
        assert status == 0, error
        return json.loads(out)

    return run


@pytest.fixture
def prose(tmp_path):
    path = tmp_path / "book.txt"
    path.write_text("Thank you very much. How are you today?\n" * 500)
    return path


def test_public_rounds_move_the_model_and_cost_nothing():
    run = fedpriv.simulate(
        pulled(), **RUN, noise_multiplier=0, public_rounds=3, public_server_lr=2, client_lr=0.1
    )
    assert weights(run) == pytest.approx([2 * 0.1, 3 * 2 * 0.1])
    assert len(run.ledger) == 2


def test_the_optimiser_starts_anew_after_the_switch():
    run = fedpriv.simulate(
        pulled(), **RUN, noise_multiplier=0, public_rounds=1, server_optimizer="momentum"
    )
    assert weights(run) == pytest.approx([0.1 + 0.19, 0.1])


@pytest.mark.parametrize(
    ("mixing", "public_share"),
    [({"public_weight": 0.25}, 0.75), ({"public_weight": 1, "final_public_weight": 0.5}, 2.25)],
)
def test_mixing_blends_a_public_update_that_is_clipped_alike(mixing, public_share):
    settings = RUN | {"rounds": 3, "noise_multiplier": 0, "client_lr": 1, "clip_norm": 2}
    run = fedpriv.simulate(pulled(public=(0.0, 50.0)), **settings, **mixing)
    assert weights(run) == pytest.approx([3 - public_share, 2 * public_share], rel=1e-5)


def test_mixing_scales_the_noise_with_the_private_update_and_leaves_epsilon():
    settings = RUN | {"rounds": 1, "noise_multiplier": 2, "seed": 0}
    alone = fedpriv.simulate(pulled(size=1000), **settings, public_rounds=0)
    mixed = fedpriv.simulate(pulled(size=1000), **settings, public_weight=0.75)
    assert weights(alone)[2:].std() == pytest.approx(0.2, rel=0.1)
    assert weights(mixed)[2:] == pytest.approx(weights(alone)[2:] / 4)
    assert mixed.epsilon == alone.epsilon


def test_a_plateau_is_measured_against_the_best_loss_so_far():
    losses = [2.0, 1.0, 1.5, 1.2, 0.9999, None, 0.9]
    history = [{"round": 1}, *({PUBLIC_LOSS: loss} for loss in losses)]
    assert public_rounds.stalls(history) == [False, False, True, True, True, True, False]


def test_the_switch_comes_when_the_validation_loss_stops_improving(regression, tmp_path):
    noisy = [(x, y + torch.sin(50 * x[:, :1])) for x, y in regression(users=30).data]
    task = regression(public=noisy)
    fedpriv.simulate(task, **RUN, noise_multiplier=1, public_patience=2, seed=0, out=tmp_path)
    history = read_records(tmp_path / "public/metrics.jsonl")
    stalled = "".join("x" if stall else "." for stall in public_rounds.stalls(history))
    assert stalled.index("xx") == len(stalled) - 2
    assert len(history) == 10 * len(stalled) < 200


def test_an_interrupted_public_phase_continues_where_it_was(regression, crash, tmp_path):
    def model():
        net = nn.Linear(2, 1)
        net.bias.requires_grad_(False)
        return net

    task = regression(model=model, public=regression(users=9).data)
    settings = RUN | {"noise_multiplier": 1, "public_rounds": 5, "public_users_per_round": 3}
    settings |= {"server_optimizer": "adam", "seed": 1, "out": tmp_path}
    whole = fedpriv.simulate(task, **settings | {"out": None})
    assert crash(PublicRounds, "step", 4, lambda: fedpriv.simulate(task, **settings))
    assert len(read_records(tmp_path / "public/metrics.jsonl")) == 3
    resumed = fedpriv.simulate(task, out=tmp_path, resume=True, workers=0)
    assert weights(resumed) == pytest.approx(weights(whole), rel=1e-6)
    assert resumed.epsilon == whole.epsilon


def test_pretraining_learns_from_all_of_one_book_and_a_private_run_goes_on(pretrain, prose, tiny):
    facts = pretrain("--data", prose, "--rounds", 20, "--users-per-round", 3, "--out", "book")
    assert facts["public_users"] == 11  # 4,000 words are 13 passages, of which 2 are held out
    assert facts["top1"] > 0.5
    run, alone = fedpriv.simulate(**tiny, init=facts["out"]), fedpriv.simulate(**tiny)
    assert run.epsilon == alone.epsilon
    assert run.summary["initial_metrics"]["top1"] > 0.3
    assert any("could not be checked by user id" in note for note in run.summary["notes"])


def test_one_configuration_does_what_the_two_commands_do(pretrain, tiny, tmp_path):
    pretrain("--data", tiny["data"], "--public-users=0.3", "--rounds=3", "--seed=0", "--out=first")
    steps = fedpriv.simulate(**tiny, seed=0, init=tmp_path / "first")
    once = fedpriv.simulate(**tiny, seed=0, public_users=0.3, public_rounds=3)
    assert torch.equal(once.model.embedding, steps.model.embedding)
    places = np.array([user_key(f"user{user}") / 2**64 for user in range(60)])
    assert once.summary["users"] == np.sum((places > 0.15) & (places < 0.7))


def test_only_the_public_share_touches_a_pretrained_model(pretrain, corpus, tmp_path):
    def model(name, rewritten):
        rows = list(map(json.loads, corpus.read_text().splitlines()))
        for row in rows:
            if rewritten(user_key(row["user"]) / 2**64):
                row["text"] = "go home now"
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
        pretrain(
            f"--data={name}.json", "--public-users=0.3", "--rounds=2", "--seed=0", "--out", name
        )
        return (tmp_path / name / "model.safetensors").read_bytes()

    original = model("original", lambda place: False)
    assert model("private", lambda place: place < 0.7) == original
    assert model("public", lambda place: place > 0.7) != original


def test_a_user_on_both_sides_is_refused_however_they_got_there(pretrain, prose, tiny, tmp_path):
    shared = tmp_path / "shared.csv"
    shared.write_text("author,body\n" + "".join(f"user{n},thank you\n" for n in range(59, 80)))
    with pytest.raises(fedpriv.InputError, match=BOTH_SIDES):
        fedpriv.simulate(**tiny, public_data=shared, out=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    first = pretrain("--data", shared, "--rounds=1", "--out=first")["out"]
    second = pretrain("--data", prose, "--rounds=1", "--init", first, "--out=second")["out"]
    others = tmp_path / "others.csv"
    others.write_text("user,text\n" + "".join(f"other{n},go home\n" for n in range(40)))
    third = fedpriv.simulate(**tiny | {"data": others}, init=second, out=tmp_path / "third").out
    for parent in (first, second, third):
        with pytest.raises(fedpriv.InputError, match=BOTH_SIDES):
            fedpriv.simulate(**tiny, init=parent)
    (third / "public_users.npy").unlink()
    with pytest.raises(fedpriv.InputError, match="unknown who was public"):
        fedpriv.simulate(**tiny, init=third)


@pytest.mark.parametrize("private", ["chat.csv", "copy.csv"])
def test_a_file_cannot_pass_as_public_by_an_unusual_user_column(pretrain, tiny, tmp_path, private):
    for name in ("chat.csv", "copy.csv"):
        (tmp_path / name).write_text("nick,text\n" + "".join(f"n{n},go home\n" for n in range(40)))
    parent = pretrain("--data=chat.csv", "--rounds=1", "--out=first")["out"]
    settings = tiny | {"data": private, "user_column": "nick"}
    for route in ({"init": parent}, {"public_data": "chat.csv"}):
        with pytest.raises(fedpriv.InputError, match=BOTH_SIDES):
            fedpriv.simulate(**settings, **route)


def test_private_files_cannot_pass_as_public_under_other_names(tiny, tmp_path):
    for user in range(40):
        (folder := tmp_path / "users" / f"user{user}").mkdir(parents=True)
        (folder / "notes.txt").write_text(
            f"I want to go home for {user} days. Thank you very much."
        )
    with pytest.raises(fedpriv.InputError, match=BOTH_SIDES):
        fedpriv.simulate(**tiny | {"data": tmp_path / "users"}, public_data=tmp_path / "users/*/*")


def test_a_public_phase_remembers_its_users_when_the_data_change(crash, tiny, tmp_path):
    (public := tmp_path / "public.csv").write_text("user,text\nann,go home\nbob,thank you\n")
    (private := tmp_path / "private.jsonl").write_bytes(Path(tiny["data"]).read_bytes())
    settings = tiny | {"data": private, "public_data": public, "out": tmp_path / "run"}
    assert crash(PublicRounds, "step", 2, lambda: fedpriv.simulate(**settings, public_rounds=3))
    public.write_text("user,text\nbob,thank you\n")
    private.write_text(private.read_text() + '{"user": "ann", "text": "go home"}\n')
    with pytest.raises(fedpriv.InputError, match=BOTH_SIDES):
        fedpriv.simulate(out=tmp_path / "run", resume=True, workers=0)
    assert (tmp_path / "run/public/checkpoint.safetensors").exists()


def test_users_whom_an_earlier_run_protected_cannot_turn_public(cli, tiny, tmp_path):
    fedpriv.simulate(**tiny, out=tmp_path / "private")
    status, _, error = cli("pretrain", "--init=private", "--data", tiny["data"], "--workers=0")
    assert (status, BOTH_SIDES in error) == (2, True)


def test_the_check_of_earlier_runs_follows_a_basis(cli, prose, tiny, tmp_path):
    (others := tmp_path / "others.csv").write_text(
        "user,text\n" + "".join(f"other{n},go home\n" for n in range(40))
    )
    fedpriv.simulate(**tiny, out=tmp_path / "private")
    sizes = ("--updates=2", "--workers=0", "--out=basis")
    assert cli("analyze", "spectrum", "private", "--data", prose, *sizes)[0] == 0
    settings = tiny | {"data": others, "basis": "basis", "public_rounds": 1}
    with pytest.raises(fedpriv.InputError, match=BOTH_SIDES):
        fedpriv.simulate(**settings, public_data=tiny["data"])


def test_a_run_says_when_an_earlier_ones_users_cannot_be_checked(regression, tmp_path):
    first, second = (
        dict(zip(ids, regression(users=10).data, strict=True)) for ids in ("abcdefghij", range(10))
    )
    settings = RUN | {"noise_multiplier": 1, "public_rounds": 1}
    parent = fedpriv.simulate(regression(data=first, public=second), **settings, out=tmp_path)
    child = fedpriv.simulate(regression(data=first, public=second), **settings, init=tmp_path)
    unchecked = [
        "could not be checked" in " ".join(run.summary["notes"]) for run in (parent, child)
    ]
    assert unchecked == [False, True]


def test_a_new_share_trains_after_init_and_lowers_the_rate(pretrain, prose, tiny, tmp_path):
    parent = pretrain("--data", prose, "--rounds=1", "--out=book")["out"]
    run = fedpriv.simulate(**tiny, init=parent, public_users=0.3, out=tmp_path / "run", seed=0)
    assert read_records(run.out / "public/metrics.jsonl")
    later = fedpriv.simulate(**tiny, init=run.out, out=tmp_path / "later")
    for folder in (run.out, later.out):
        assert "\nserver_lr = 0.003\n" in (folder / "config.toml").read_text()


def test_a_task_refuses_a_shared_id_or_entry(regression):
    first, second, third = regression(users=3).data
    for data, public in [({"a": first}, {"a": second}), ([first, second], [third, second])]:
        with pytest.raises(fedpriv.InputError, match="both the task's data and its public data"):
            regression(data=data, public=public)


def test_pretraining_hands_on_the_charges_of_a_private_start(pretrain, prose, tiny, tmp_path):
    fedpriv.simulate(**tiny, out=tmp_path / "private")
    middle = pretrain("--data", prose, "--rounds=9", "--init=private", "--out=middle")
    assert len(fedpriv.simulate(**tiny, init=middle["out"]).ledger) == 2 * tiny["rounds"]


def test_a_pretraining_folder_is_not_taken_for_a_private_run(pretrain, prose, cli):
    facts = pretrain("--data", prose, "--rounds=2", "--out=book")
    assert pretrain("--resume", "--out=book") == facts
    Path("private.toml").write_text('data = "book.txt"\nepsilon = 2\n')
    assert cli("predict", "book", "thank")[0] == 0
    for command, cause in [
        (("simulate", "--resume", "--out=book"), "a run of 'fedpriv pretrain'"),
        (("statement", "book"), "makes no privacy claim"),
        (("pretrain", "private.toml"), "not taken as public"),
        (("pretrain", "--data", prose, "--public-users=0"), "leaves nobody"),
        (("pretrain",), "Name the public text"),
        (("simulate", "--data", "book/vocabulary.txt", "--basis-rank=2"), "need a --basis"),
    ]:
        status, _, error = cli(*command)
        assert (status, cause in error) == (2, True), error


def test_a_folder_from_before_public_data_resumes_and_is_built_on(tiny, tmp_path):
    old = fedpriv.simulate(**tiny, out=tmp_path / "old")
    manifest = json.loads((old.out / "run.json").read_text())
    del manifest["pretraining"]
    for name in PublicSettings.names():
        del manifest["settings"][name]
    (old.out / "run.json").write_text(json.dumps(manifest))
    assert fedpriv.simulate(out=old.out, resume=True, workers=0).epsilon == old.epsilon
    assert fedpriv.simulate(**tiny, init=old.out).epsilon > old.epsilon
