"""What earlier releases stored still opens, and what they offered is still there."""

import json
import runpy
import zipfile
from pathlib import Path

import pytest

import fedpriv
from fedpriv.deploy.device.folder import DeviceFolder
from fedpriv.deploy.helper.folder import HelperFolder
from fedpriv.deploy.helper.records import FolderRecords
from fedpriv.privacy.secure_aggregation.helper import Helper
from tests.two_servers import HELPER_KEY

pytestmark = pytest.mark.usefixtures("blank_figures")

HERE = Path(__file__).parent
EXPECTED = {
    path.name: json.loads(zipfile.Path(path, "expected.json").read_text())
    for path in sorted(HERE.glob("*.zip"))
}


@pytest.fixture(scope="module")
def record():
    return runpy.run_path(HERE / "record.py")


@pytest.fixture
def stored(archive, record, tmp_path, monkeypatch):
    record["unpack"](HERE / archive, tmp_path)
    monkeypatch.setenv("FEDPRIV_STATE", str(tmp_path / "state"))
    return tmp_path


@pytest.mark.parametrize(
    ("archive", "line"), [(name, line) for name in EXPECTED for line in EXPECTED[name]["uses"]]
)
def test_stored_files_give_the_same_results(cli, stored, archive, line):
    status, out, err = cli(*line.split(), "--json")
    assert status == 0, err
    for name, value in EXPECTED[archive]["uses"][line].items():
        close = pytest.approx(value, rel=1e-4) if isinstance(value, float) else value
        assert json.loads(out)[name] == close, name


@pytest.mark.parametrize("archive", EXPECTED)
def test_a_stored_ledger_keeps_its_charges_and_its_cap(stored):
    ledger = fedpriv.Ledger(stored / "shared.jsonl")
    assert (len(ledger), ledger.cap.epsilon) == (2, 20)


@pytest.mark.parametrize("archive", EXPECTED)
def test_a_device_remembers_its_stored_turns(stored, record):
    with pytest.raises(fedpriv.InputError, match="limits"):
        DeviceFolder(stored / "device").admit(record["TURN"] | {"step": 1})


@pytest.mark.parametrize(
    "archive", [n for n in EXPECTED if "statement masked" in EXPECTED[n]["uses"]]
)
def test_a_helper_continues_its_stored_mechanism(stored):
    folder = HelperFolder(stored / "helper")
    (file,) = folder.mechanisms.iterdir()
    records, digest = FolderRecords(folder, print), bytes.fromhex(file.stem)
    memory, helper = records.load(digest), Helper(HELPER_KEY, records)
    assert (memory.description.digest, list(memory.turns.values())) == (digest, [(1, 0)])
    assert memory.buffers["buffers"].shape == (4, 3)
    assert helper.close(digest, 0) == memory.answer != helper.close(digest, 1)


@pytest.mark.parametrize("archive", EXPECTED)
def test_no_flag_or_parameter_has_gone(archive, record):
    now = record["interface"]()
    for owner, names in EXPECTED[archive]["names"].items():
        public = {name for name in names if not name.startswith("_")}
        assert public <= set(now[owner]), owner
