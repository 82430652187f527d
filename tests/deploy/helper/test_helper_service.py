"""The helper's own process and files: who may ask it, and what it does with a damaged disk."""

import itertools
import json
import os
import ssl
from contextlib import suppress
from dataclasses import replace

import httpx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from fedpriv.accounting.cap import Cap
from fedpriv.accounting.gaussian import gaussian_noise_multiplier
from fedpriv.deploy.device.folder import DeviceFolder
from fedpriv.deploy.helper import records, service
from fedpriv.deploy.helper.link import HelperLink
from fedpriv.deploy.helper.records import FolderRecords
from fedpriv.deploy.server import proxy
from fedpriv.deploy.server.folder import Invitation, ServerFolder
from fedpriv.deploy.services import free_port
from fedpriv.deploy.web_server import serving
from fedpriv.errors import InputError
from fedpriv.privacy.secure_aggregation.description import RefusedError
from fedpriv.privacy.secure_aggregation.helper import EndedError, Helper
from fedpriv.runs.store.documents import read_document
from tests.conftest import Crash
from tests.two_servers import HELPER_KEY, NAMES, Parties


def on_disk(folder, **constants):
    return Parties(records=FolderRecords(folder, lambda _: None), noise=2.0, **constants)


def restart(parties, folder):
    parties.helper = Helper(HELPER_KEY, FolderRecords(folder, lambda _: None))


@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("failure", [Crash, OSError])
def test_a_helper_killed_at_any_write_never_answers_a_step_twice_differently(
    folders, monkeypatch, call, failure
):
    outcomes, real = set(), getattr(os, call)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # for speed; no power is lost here
    for nth in itertools.count(1):
        parties, writes, answers = on_disk(folders.helper, steps=2, turns=1), itertools.count(1), {}

        def fragile(*given, writes=writes, nth=nth):
            if next(writes) == nth:
                raise failure
            real(*given)

        def ask(parties=parties, answers=answers):
            for step in (0, 0, 1, 1):
                parties.admits(step, NAMES[0], parties.upload(0, step=step).sealed)
                with suppress(RefusedError):
                    answer = parties.helper.close(parties.digest, step)
                    assert answers.setdefault(step, answer) == answer
                    assert parties.records.charged_steps(parties.digest) > step

        with monkeypatch.context() as patch, suppress(failure):
            patch.setattr(os, call, fragile)
            ask()
            break
        if failure is Crash:
            restart(parties, folders.helper)
        ask()
        outcomes.add(len(answers))
    assert {0, 1} <= outcomes  # the mechanism has ended, in either step


def test_turns_and_noise_outlast_a_restart(folders):
    parties = on_disk(folders.helper, length=2000, turns=1)
    upload = parties.upload(0)
    assert parties.admits(0, NAMES[0], upload.sealed)
    first = parties.helpers_noise(0, upload)
    restart(parties, folders.helper)
    assert parties.helpers_noise(0, upload).tolist() == first.tolist()
    assert not parties.admits(1, NAMES[0], parties.upload(0, step=1).sealed)
    assert parties.helpers_noise(1) @ first / (first @ first) == pytest.approx(-0.5, abs=0.15)


@pytest.mark.parametrize("loss", ["older copy", "another's", "damaged", "deleted"])
def test_lost_buffers_or_records_end_the_mechanism(folders, loss):
    other, parties = on_disk(folders.helper), on_disk(folders.helper)
    file, others = (
        folders.helper.mechanisms / f"{p.digest.hex()}.safetensors" for p in (parties, other)
    )
    older = file.read_bytes()
    for one in (other, parties):
        one.helper.close(one.digest, 0)
    damaged = bytearray(file.read_bytes())
    damaged[-1] ^= 1
    file.unlink()
    if content := {"older copy": older, "another's": others.read_bytes(), "damaged": damaged}.get(
        loss
    ):
        file.write_bytes(content)
    restart(parties, folders.helper)
    for step in (0, 1):
        with pytest.raises(EndedError):
            parties.helper.close(parties.digest, step)


def test_the_cap_holds_over_mechanisms_that_were_begun_together(folders):
    folder = folders.new_helper("capped", epsilon=3)
    first, second = (on_disk(folder, steps=1) for _ in range(2))
    first.helper.close(first.digest, 0)
    assert not second.helper.progress(second.digest).can_close
    with pytest.raises(RefusedError, match="cap"):
        second.helper.close(second.digest, 0)
    assert len(folder.ledger()) == 1


def test_the_room_that_is_named_is_the_most_that_fits():
    cap, spent = Cap(8, 1e-8), {(1.0, 2.0): 1}
    room = float(cap.room_in_words(spent).split()[7])
    costs = [{(1.0, gaussian_noise_multiplier(e, 1e-8)): 1} for e in (room, room + 0.02)]
    assert [cap.admits(spent | cost) for cost in costs] == [True, False]


def test_a_full_disk_costs_the_helper_no_charge(folders, monkeypatch):
    parties = on_disk(folders.helper)

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(records, "reserved_space", full)
        with pytest.raises(RefusedError, match="disk"):
            parties.helper.close(parties.digest, 0)
    parties.helper.close(parties.digest, 0)
    assert len(folders.helper.ledger()) == 1


def test_runs_that_never_began_do_not_push_out_one_that_has(folders):
    parties = on_disk(folders.helper)
    parties.helper.close(parties.digest, 0)
    for _ in range(20):
        parties.helper.begin(parties.proposal.to_bytes())
    assert len(list(folders.helper.mechanisms.iterdir())) == 16
    assert parties.helper.progress(parties.digest).step == 1


@pytest.mark.parametrize("loss", ["deleted", "restored", "uncapped", "damaged"])
def test_a_helper_whose_ledger_is_lost_must_be_destroyed(folders, cli, loss):
    file = folders.helper.ledger_file
    backup, parties = file.read_text(), on_disk(folders.helper)
    parties.helper.close(parties.digest, 0)
    uncapped = '{"format": "fedpriv-ledger", "version": 1}\n'
    contents = {"restored": backup, "uncapped": uncapped, "damaged": backup + "?\n"}
    file.write_text(contents[loss]) if loss in contents else file.unlink()
    status, _, err = cli("deploy", "helper", "run", "helper")
    assert (status, "helper destroy" in err) == (2, True)
    assert cli("deploy", "helper", "destroy", "helper")[0] == 2
    assert folders.helper.has_key()
    assert cli("deploy", "helper", "destroy", "helper", "--yes")[0] == 0
    assert "is destroyed" in cli("deploy", "helper", "run", "helper")[2]
    assert not folders.helper.mechanisms.exists()


def test_the_two_servers_authenticate_each_other(folders, running, tmp_path):
    card, proposal = folders.helper.card(), Parties(noise=2.0).proposal.to_bytes()
    (stranger := ServerFolder(tmp_path / "stranger")).create("127.0.0.1", free_port(), None)
    stranger.use_helper(card)
    impostor = replace(folders.new_helper("impostor").card(), address=card.address)
    for server, expected in ((stranger, card), (folders.server, impostor)):
        with (
            HelperLink(server, expected, print) as link,
            pytest.raises(InputError, match="not answer"),
        ):
            link.begin(proposal)
    with pytest.raises(httpx.TransportError):
        httpx.post(
            f"https://{card.address}/v1/mechanisms", content=proposal, verify=False, trust_env=False
        )
    assert not list(folders.helper.mechanisms.iterdir())
    with HelperLink(folders.server, card, print) as link:
        assert len(link.begin(proposal)) == 32


@pytest.fixture
def client(folders, running):
    tls = ssl.create_default_context(cadata=folders.helper.card().authority)
    tls.load_cert_chain(folders.server.client_certificate, folders.server.client_key)
    address = f"https://{folders.helper.card().address}/v1/mechanisms"
    with httpx.Client(verify=tls, trust_env=False) as session:
        proposal = Parties(noise=2.0).proposal
        nonce = session.post(address, content=proposal.to_bytes()).content
        yield session, address, replace(proposal, nonce=nonce).digest.hex()


@settings(suppress_health_check=list(HealthCheck))
@given(
    name=st.sampled_from([None, "", "zz", "00", "ab" * 32, "ab" * 300, "%2e%2e"]),
    step=st.integers(-1, 2**70).filter(bool),
    action=st.sampled_from(["admit", "close", None]),
    body=st.binary(max_size=400) | st.just(bytes(2000)),
)
def test_fuzzed_requests_are_refused_and_charge_nothing(folders, client, name, step, action, body):
    session, address, digest = client
    path = f"/{digest if name is None else name}/{step}/{action}" if action else ""
    assert session.post(address + path, content=body).status_code in (403, 404, 410, 413)
    assert len(folders.helper.ledger()) == 0


@pytest.mark.parametrize("answer", [b"", b"[]", b'{"step": "x"}', b"\xff" * 9, bytes(10**6)])
def test_a_helpers_nonsense_is_a_clear_refusal(folders, answer):
    app = Starlette(routes=[Route("/{path:path}", lambda _: Response(answer), methods=["POST"])])
    tls = service._tls(str(folders.helper.certificate), str(folders.helper.tls_key))
    with (
        serving(app, "127.0.0.1", folders.helper.read().place.port, tls),
        HelperLink(folders.server, folders.helper.card(), print) as link,
        pytest.raises(RefusedError, match="tell its operator"),
    ):
        link.progress(bytes(32))


# Setting up


def test_a_devices_helper_cannot_be_lost_or_overlooked(folders, cli, tmp_path):
    cli("deploy", "join", "ann", "server/invitation.json")
    assert "only masked" in cli("deploy", "helper", "use", "ann", "helper/helper.json")[1]
    assert folders.helper.card().fingerprint in cli("deploy", "status", "ann")[1]
    device = DeviceFolder(tmp_path / "ann")
    with pytest.raises(InputError, match="upgrade"):  # as earlier releases read it
        read_document(device.index, Invitation, "")
    with device.device.claimed():
        assert "Stop this device" in cli("deploy", "helper", "use", "ann", "helper/helper.json")[2]


def test_a_servers_invitation_cannot_give_a_device_a_helper(folders, cli, tmp_path):
    invitation = json.loads(folders.server.invitation.read_text())
    invitation["helper"] = json.loads(folders.helper.card_file.read_text())
    (tmp_path / "forged.json").write_text(json.dumps(invitation))
    assert cli("deploy", "join", "ann", "forged.json")[0] == 0
    assert DeviceFolder(tmp_path / "ann").helper() is None


@pytest.mark.parametrize(
    "change",
    [{"public_key": "04" + "00" * 64}, {"authority": "x"}, {"epsilon": -1}, {"address": "a b"}],
)
def test_a_damaged_card_is_refused(folders, cli, tmp_path, change):
    card = json.loads(folders.helper.card_file.read_text())
    (tmp_path / "card.json").write_text(json.dumps(card | change))
    status, _, err = cli("deploy", "helper", "use", "server", "card.json")
    assert (status, "is damaged" in err) == (2, True)


def test_a_card_that_windows_has_saved_is_the_same_card(folders, cli, tmp_path):
    text = folders.helper.card_file.read_text()
    (tmp_path / "card.json").write_text(text, "utf-16", newline="\r\n")
    facts = json.loads(cli("deploy", "helper", "use", "server", "card.json", "--json")[1])
    assert facts["fingerprint"] == folders.helper.card().fingerprint


@pytest.mark.parametrize(
    "flag", ["--epsilon=0", "--epsilon=1e-9", "--delta=2", "--host=a/b", "--server=x"]
)
def test_a_bad_setup_leaves_no_folder(folders, cli, flag):
    good = ["--host=localhost", "--server=server/invitation.json", "--epsilon=8", "--delta=1e-6"]
    status, _, err = cli("deploy", "helper", "init", "new", *good, flag)
    assert (status, "ledger-cap" in err, os.path.lexists("new")) == (2, False, False)


def test_a_server_with_a_helper_serves_the_page_only_if_it_is_told_to(folders, cli, monkeypatch):
    monkeypatch.setattr("fedpriv.deploy.browsers.require_page", lambda: None)
    page = ["deploy", "page", "server", "--host=localhost", "--port=8080"]
    assert proxy.page_host(folders.server) is None
    assert "must trust it" in cli(*page)[2]
    assert proxy.page_host(folders.server) == "server"
    assert cli(*page, '--hosted-at=https://a.org"; evil')[0] == 2
    assert cli(*page, "--hosted-at=HTTPS://Helper.example.net:443/")[0] == 0
    assert proxy.page_host(folders.server) == "helper"
    assert "\thttps://helper.example.net/#t=" in cli("deploy", "invite", "server", "ann")[1]
