import pytest

from fedpriv import InputError
from fedpriv.data.holdout import split_users
from fedpriv.data.origin import ReadOptions
from fedpriv.data.prepare import prepare
from fedpriv.data.vocabulary import Vocabulary
from fedpriv.sweeps import tuning
from fedpriv.sweeps.plan import read_plan


@pytest.fixture
def plan(tmp_path):
    def read(text="", **flags):
        (tmp_path / "study.toml").write_text(text)
        return read_plan(tmp_path / "study.toml", flags)[0]

    return read


def labels(plan):
    return [cell.label for cell in plan.cells()]


def test_the_default_is_three_variants_at_three_budgets_and_without_noise(plan):
    variants = ["FedAvg", "FedSGD (one batch)", "FedSGD (all data)"]
    levels = ["ε = 2", "ε = 4", "ε = 8", "no noise"]
    assert labels(plan()) == [f"{name}, {one}" for name in variants for one in levels]


def test_flags_override_the_files_budgets(plan):
    assert plan("epsilons = [1]", epsilons="8, 2,2").levels[:2] == [{"epsilon": 2}, {"epsilon": 8}]
    assert plan("epsilon = 3", epsilons="1", baseline=False).levels == [{"epsilon": 1}]
    assert plan("[compare]\nepsilons = [1]", noise_multiplier=0).levels == [{"noise_multiplier": 0}]


def test_the_baseline_follows_a_schedules_clip_norms_but_not_its_noise(plan):
    schedule = ["3:noise_multiplier=2", "5:noise_multiplier=3,clip_norm=0.1"]
    private, baseline = plan(algorithm="fedavg", noise_multiplier=1, schedule=schedule).cells()
    assert [phase["noise_multiplier"] for phase in private.given["schedule"]] == [2, 3]
    assert baseline.given["schedule"] == [{"round": 5, "clip_norm": 0.1}]


def test_variants_combine_with_swept_values_and_may_set_their_own_noise(plan):
    text = """
    epsilon = 4
    baseline = false
    sweep = { clip-norm = [0.5, 1], algorithm = ["fedsgd"] }
    variants = { private = {}, "as is" = { noise_multiplier = 0 } }
    """
    cells = list(plan(text).cells())
    assert cells[1].label == "private, clip_norm 1, FedSGD"
    assert cells[1].given == {"epsilon": 4, "clip_norm": 1, "algorithm": "fedsgd"}
    assert cells[2].given == {"noise_multiplier": 0, "clip_norm": 0.5, "algorithm": "fedsgd"}


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("", {"epsilons": "2,x"}, "2,4,8"),
        ("", {"epsilons": "0"}, "above 0"),
        ("", {"epsilons": "2", "epsilon": 3}, "not both"),
        ("", {"seeds": 0}, "seeds"),
        ("baseline = 'no'", {}, "true or false"),
        ("sweep = 3", {}, "table"),
        ("[sweep]\nclip_nrom = [1]", {}, "clip_norm"),
        ("[sweep]\nrounds = 3", {}, "list"),
        ("[sweep]\nrounds = [3, 3]", {}, "twice"),
        ("[sweep]\nrounds = [3]", {"rounds": 2}, "rounds"),
        ("[sweep]\nworkers = [1]", {}, "workers"),
        ("[variants]\nrounds = 3", {}, "variants.NAME"),
        ("[sweep]\nnoise_std = [1, 2]", {"epsilons": "2"}, "leave out `epsilons`"),
        ("[sweep]\nnoise_std = [1, 2]", {"baseline": True}, "leave out `baseline`"),
    ],
)
def test_bad_plans_name_the_cause(plan, text, flags, cause):
    with pytest.raises(InputError, match=cause):
        plan(text, **flags)


def test_the_algorithms_are_tuned_unless_the_preset_was_tuned_on_these_data(plan):
    assert tuning.trial_count(plan()) == 0
    assert tuning.trial_count(plan(data="mine.csv")) == tuning.TRIALS
    assert tuning.trial_count(plan("[sweep]\nrounds = [3]", data="mine.csv")) == 0
    cells = tuning.tuning_cells(plan(client_lr=1))
    assert [cell.level for cell in cells] == ["ε = 4", "no noise"] * 3
    assert list(tuning.starting_point(cells[0])) == ["server_lr", "clip_norm"]


def test_validation_users_neither_train_nor_are_reported_on(corpus):
    store = prepare([str(corpus)], ReadOptions(), Vocabulary(["you"]))
    training, reported, _ = map(set, split_users(store, 0.15, 1))
    fewer, _, scored = map(set, split_users(store, 0.15, 1, 0.2))
    assert scored
    assert scored == training - fewer
    assert not (scored | fewer) & reported
