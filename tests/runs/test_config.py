import ast
import re
import runpy
from dataclasses import fields
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedpriv import InputError
from fedpriv.data.origin import ReadOptions
from fedpriv.privacy.registry import MECHANISMS
from fedpriv.runs.config.fields import Trait
from fedpriv.runs.config.layers import gather
from fedpriv.runs.config.settings import FIELDS, Settings, names_with
from fedpriv.runs.tasks.defaults import complete
from fedpriv.runs.tasks.registry import FAMILIES

PROJECT = Path(__file__).parents[2]


@pytest.fixture
def settle(tmp_path):
    def run(toml="", encoding="utf-8", **flags):
        (tmp_path / "run.toml").write_text(toml, encoding)
        return SimpleNamespace(**complete(gather(tmp_path / "run.toml", flags)).flat())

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


def test_the_manuals_table_of_settings_is_up_to_date():
    page = (PROJECT / "docs/configuration.md").read_text("utf-8")
    with_table = runpy.run_path(PROJECT / "docs/settings_table.py")["with_table"]
    assert page == with_table(page), "Run python docs/settings_table.py"
    assert all(f"| `{name}` |" in page for name in FIELDS)


@cache
def attributes_read():
    """Return each `group.name` in the source, with the last word before the dot as the group."""
    found = set()
    for path in (PROJECT / "fedpriv").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Attribute):
                found.add((re.split(r"[._]", ast.unparse(node.value))[-1], node.attr))
    return found


@pytest.mark.parametrize("group", fields(Settings), ids=lambda group: group.name)
def test_no_setting_is_accepted_and_never_read(group):
    # These two kinds are handed on whole, to something with a field of the same name.
    handed_on = {option.name for option in fields(ReadOptions)}
    handed_on |= {name for kind in MECHANISMS.values() for name in kind.field_names()}
    # `resume` and `preset` are read while the settings are still flat.
    handed_on |= {"resume", "preset"}
    holders = (group.name, "settings", "self")
    read = {name for holder, name in attributes_read() if holder in holders}
    assert group.type.names() - read - handed_on == set()


def test_every_setting_of_a_task_has_a_family_that_reads_it():
    assert names_with(Trait.OF_TASK) == set().union(*(family.settings for family in FAMILIES))
