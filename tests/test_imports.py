"""What ruff and import-linter cannot check about imports by themselves."""

import pkgutil
import tomllib
from importlib import import_module
from pathlib import Path

import grimp
import pytest

PUBLIC = {"flwr.app", "flwr.clientapp", "flwr.common", "flwr.serverapp", "flwr.serverapp.strategy"}


@pytest.mark.parametrize("package", ["flwr", *sorted(PUBLIC - {"flwr.serverapp.strategy"})])
def test_the_lint_rule_bans_every_private_module_of_the_installed_flower(package):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    banned = project["tool"]["ruff"]["lint"]["flake8-tidy-imports"]["banned-api"]
    modules = pkgutil.iter_modules(import_module(package).__path__, f"{package}.")
    assert {module.name for module in modules} - PUBLIC - set(banned) == set()


def test_training_has_no_import_cycle_even_for_type_annotations():
    graph = grimp.build_graph("fedpriv", exclude_type_checking_imports=False, cache_dir=None)
    assert graph.nominate_cycle_breakers("fedpriv.training") == set()
