"""Enrolling in bulk and by invitation, and what the front desk admits."""

import json
import time

import httpx
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from fedpriv import InputError
from fedpriv.deploy import browsers
from fedpriv.deploy.certificates import spell_public_key
from fedpriv.deploy.fleet.desk import open_desk
from fedpriv.deploy.server import invitations, service
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.deploy.server.invitations import Link
from fedpriv.federation.link.signatures import public_pem, signed_headers
from fedpriv.federation.link.superlink import Busy, Unreachable


def new_key():
    return ec.generate_private_key(ec.SECP384R1())


@pytest.fixture
def folder(cli, tmp_path):
    cli("deploy", "init", "server", "--host=localhost")
    return ServerFolder(tmp_path / "server")


@pytest.fixture
def desk(folder):
    with open_desk(folder, b"operator") as port, httpx.Client(trust_env=False) as client:

        def ask(path, key=None, age=0, method="POST", headers=None, **body):
            headers = signed_headers(key, time.time() - age) if key else headers
            return client.request(method, f"http://127.0.0.1:{port}{path}", headers=headers, **body)

        yield ask


def token_for(folder, name, hours=1):
    return Link.parse(invitations.invite(folder, [name], hours)[name]).token


def test_a_folder_of_keys_is_enrolled_whole_or_not_at_all(cli, folder, tmp_path):
    (keys := tmp_path / "keys").mkdir()
    for name in ("ann.pub", "Bob Ng.PUB", "ANN.pub"):
        (keys / name).write_text(spell_public_key(new_key().public_key()) + "\r\n", "utf-8-sig")
    (keys / "._ann.pub").write_bytes(b"\0\5\x16")
    status, _, err = cli("deploy", "enrol", "server", "--from=keys")
    assert (status, "second user" in err, folder.roster().devices) == (2, True, {})
    (keys / "ANN.pub").unlink()
    for new in (2, 0):
        facts = json.loads(cli("deploy", "enrol", "server", "--from=keys", "--json")[1])
        assert facts == {"devices": 2, "enrolled": new}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_of_names_gets_links_whose_tokens_are_not_stored(cli, folder, tmp_path, encoding):
    (tmp_path / "names.txt").write_bytes("Zoë\r\n\r\n bob \r\n".encode(encoding))
    links = json.loads(cli("deploy", "invite", "server", "--from=names.txt", "--json")[1])["links"]
    assert list(links) == ["Zoë", "bob"]
    assert Link.parse(links["bob"]).token not in folder.invitations.read_text()
    assert "not whole" in cli("deploy", "join", "bob", links["bob"][:-1])[2]


def test_a_link_enrols_one_key_once(folder, desk):
    replaced, token = token_for(folder, "Ann"), token_for(folder, "ann")
    ann, other = new_key(), new_key()
    assert desk("/v1/hello", ann).status_code == 403
    assert "not known" in desk("/v1/join", ann, json={"token": replaced}).json()["refusal"]
    for _ in range(2):  # the first answer may have been lost
        assert desk("/v1/join", ann, json={"token": token}).status_code == 200
    assert "another device" in desk("/v1/join", other, json={"token": token}).json()["refusal"]
    assert [desk("/v1/hello", key).status_code for key in (ann, other)] == [200, 403]
    with pytest.raises(InputError, match="enrolled already"):
        token_for(folder, "ann")

    assert desk("/v1/leave", ann).status_code == 200
    for key in (ann, other):
        assert desk("/v1/join", key, json={"token": token}).status_code == 403
    assert folder.roster().devices == {}


@pytest.mark.parametrize("enrolled", [False, True])
def test_revoking_cancels_a_link(cli, folder, enrolled):
    token, (first, second) = token_for(folder, "ann"), (new_key().public_key() for _ in "ab")
    if enrolled:
        with folder.changing_roster() as roster:
            roster.enrol("ann", spell_public_key(first))
    assert [cli("deploy", "revoke", "server", "ann")[0] for _ in "ab"] == [0, 2]
    with pytest.raises(InputError, match="not known"):
        invitations.redeem(folder, token, spell_public_key(second))


def test_a_link_expires(folder, monkeypatch):
    token, later = token_for(folder, "ann", hours=2), time.time() + 7201
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.raises(InputError, match="expired"):
        invitations.redeem(folder, token, spell_public_key(new_key().public_key()))


@pytest.mark.parametrize("body", [b"", b"[]", b'{"token": 1}', b"\xff", b"[" * 1000])
def test_a_malformed_join_is_refused(desk, body):
    assert desk("/v1/join", new_key(), content=body).status_code == 400


def test_only_the_operator_sees_who_is_online_and_only_the_enrolled_get_files(folder, desk):
    desk("/v1/join", ann := new_key(), json={"token": token_for(folder, "ann")})
    askers = [{"key": ann}, {"key": ann, "age": 3600}, {"key": new_key()}, {}]
    statuses = [desk("/admitted", method="GET", **asker).status_code for asker in askers]
    assert statuses == [200, 401, 403, 401]
    assert {
        desk(path, ann, method="GET").status_code for path in ("/online", "/notice-secret")
    } == {403}
    operator = {"method": "GET", "headers": {"fedpriv-operator": b"operator".hex()}}
    for path, online in (("/v1/hello", [public_pem(ann).decode()]), ("/v1/goodbye", [])):
        desk(path, ann)
        assert desk("/online", **operator).json() == online
    secret = desk("/notice-secret", **operator).content
    assert not [p for p in folder.path.rglob("*") if p.is_file() and secret in p.read_bytes()]


@pytest.mark.parametrize(("error", "state"), [(Busy, "busy"), (Unreachable, "stopped")])
def test_a_busy_server_is_told_from_one_that_is_down(cli, folder, monkeypatch, error, state):
    def fail(_):
        raise error("no answer")

    monkeypatch.setattr(service, "running_endpoint", fail)
    facts = json.loads(cli("deploy", "status", "server", "--json")[1])
    assert (facts["state"], facts["running"]) == (state, state == "busy")


def test_the_page_needs_a_certificate_for_its_own_name(cli, folder, monkeypatch):
    monkeypatch.setattr(browsers, "require_page", lambda: None)
    command, own = ["deploy", "page", "server"], f"--certificate={folder.certificate}"
    for flags, complaint in (
        (["--host=example.org"], "that they trust"),
        ([own, f"--key={folder.secrets / 'ca.key'}"], "not a server's certificate and its key"),
        ([own, f"--key={folder.key}", "--host=example.org"], "not for example.org"),
        ([own, f"--key={folder.key}", "--port=8443"], "another --port"),
    ):
        assert complaint in " ".join(cli(*command, *flags)[2].split())
    assert cli(*command, own, f"--key={folder.key}", "--port=9443")[0] == 0
    assert cli("deploy", "invite", "server", "ann")[1].startswith("ann\thttps://localhost:9443/#t=")
