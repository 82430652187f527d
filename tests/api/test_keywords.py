import inspect
import runpy
from pathlib import Path

import pytest

import fedpriv
from fedpriv.api import keywords
from fedpriv.runs.config.settings import FIELDS, PRETRAINING_ONLY


def test_the_typed_keywords_are_current():
    script = runpy.run_path(Path(__file__).parents[2] / "docs/settings_table.py")
    source = Path(keywords.__file__).read_text("utf-8")
    assert source == script["keywords_module"](), "Run python docs/settings_table.py"


@pytest.mark.parametrize("name", ["simulate", "compare"])
def test_every_setting_shows_in_the_signature_and_the_help(name):
    function = getattr(fedpriv, name)
    assert set(FIELDS) - PRETRAINING_ONLY <= set(inspect.signature(function).parameters)
    assert f"clip_norm: {FIELDS['clip_norm'].description}" in function.__doc__
