import re
from pathlib import Path

import pytest

from fedpriv import InputError
from fedpriv.runs.config.layers import complete, gather
from fedpriv.runs.config.settings import Settings


@pytest.fixture
def settle(tmp_path):
    def run(toml="", encoding="utf-8", **flags):
        (tmp_path / "run.toml").write_text(toml, encoding)
        return complete(gather(tmp_path / "run.toml", flags), own_task=False)

    return run


def test_flags_override_the_file_which_overrides_the_preset(settle):
    settings = settle("preset = 'paper'\nrounds = 7\nclip_norm = 3", clip_norm=4, rounds=None)
    assert (settings.clip_norm, settings.rounds, settings.client_lr) == (4, 7, 6)


def test_noise_and_epsilon_each_clear_the_other_from_a_lower_layer(settle):
    settings = settle("epsilon = 2", noise_multiplier=0)
    assert (settings.epsilon, settings.noise_multiplier) == (None, 0)
    settings = settle("preset = 'paper'\nepsilon = 2")
    assert (settings.epsilon, settings.noise_multiplier) == (2, None)


def test_a_presets_value_goes_when_the_choice_that_it_suits_is_changed(settle):
    assert settle(server_optimizer="momentum").server_lr is None
    assert settle(vocabulary="words.txt").vocabulary_size is None
    assert settle(preset="paper", tokens_per_user=160).weight_cap == 160


def test_a_file_may_use_tables_and_hyphens_and_its_paths_start_beside_it(settle, tmp_path):
    settings = settle("data = 'a.csv'\r\n[privacy]\r\nclip-norm = 2\r\n", "utf-16")
    assert (settings.data, settings.clip_norm) == ([str(tmp_path / "a.csv")], 2)


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("clip_nrom = 1", "did you mean 'clip_norm'"),
        ("epsilon = 1\nnoise_multiplier = 1", "not both"),
        ("rounds = 0", "`rounds` is 0"),
        ("rounds = true", "not a switch"),
        ("epsilon = nan", "`epsilon`"),
        ("algorithm = 'sgd'", "'fedavg' or 'fedsgd'"),
        ("rounds = = 3", "not valid TOML.*line 1"),
        ("rounds = 1\n[training]\nrounds = 2", "twice"),
    ],
)
def test_bad_files_are_refused_with_cause_and_remedy(settle, toml, message):
    with pytest.raises(InputError, match=message):
        settle(toml)


def test_text_settings_are_refused_for_an_own_task():
    with pytest.raises(InputError, match="tokens_per_user"):
        complete({"tokens_per_user": 5}, own_task=True)


def test_the_manual_describes_every_setting_as_the_program_does():
    manual = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    for name, field in Settings.model_fields.items():
        assert re.search(rf"^\| `{name}` \|.*{re.escape(field.description)}", manual, re.MULTILINE)
