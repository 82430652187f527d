"""The notice, the pace of a fleet, and a device's watch, with no process running."""

import base64
import json
import time
from contextlib import nullcontext
from email.utils import formatdate
from types import SimpleNamespace
from unittest import mock

import httpx
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import ConfigRecord
from flwr.proto.message_pb2 import ObjectTree
from scipy.stats import binom

from fedpriv import InputError
from fedpriv.deploy.certificates import spell_public_key
from fedpriv.deploy.fleet import pacing, watch
from fedpriv.deploy.fleet.board import NoticeBoard
from fedpriv.deploy.fleet.connection import Connection, Session, Welcome
from fedpriv.deploy.fleet.instruction_files import read_files
from fedpriv.deploy.fleet.notice import (
    RECEIVED,
    WANTED,
    Notice,
    device_secret,
    has_tag,
    secret_name,
)
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.federation import wire
from fedpriv.federation.link.exchange import Exchange
from fedpriv.federation.link.signatures import signer_of
from fedpriv.runs.store.documents import read_document

CONTENT = wire.Plain({"train": {"seed": 1}}, {"b": np.ones(2, "f4"), "a": np.zeros(3, "f4")})


def new_key():
    return ec.generate_private_key(ec.SECP384R1())


@pytest.fixture
def fleet(tmp_path):
    (server := ServerFolder(tmp_path / "server")).create("localhost", 8443, None)
    with server.changing_roster() as roster:
        roster.enrol_all((f"n{i}", spell_public_key(new_key().public_key())) for i in range(120))
    keys, secret = server.node_keys(), [b"first"]
    (board := NoticeBoard(server, lambda: secret[0])).stage(CONTENT, "1", 0.05)

    def welcome(user):
        own = device_secret(secret[0], keys[user])
        return Welcome(secret=own, secret_name=secret_name(secret[0]), again=20, poll=1)

    return SimpleNamespace(
        secret=secret,
        welcome=welcome,
        server=server,
        board=board,
        secrets={user: device_secret(secret[0], keys[user]) for user in keys},
        notice=lambda: read_document(server.notice, Notice, ""),
        download=lambda name: (server.served_files / name).read_bytes(),
    )


def test_the_notice_looks_the_same_for_any_cohort(fleet):
    users, lengths, seen = list(fleet.secrets), set(), []
    for cohort in ([], users[:1], users[:20], users[:20]):
        call = fleet.board.open(cohort, 30, may_close_early=False)
        lengths.add(len(tags := fleet.notice().call.tags))
        assert [u for u in users if has_tag(tags, fleet.secrets[u], WANTED, call)] == cohort
        fleet.board.close(call, cohort[:3])
        lengths.add(len(receipts := fleet.notice().receipts[-1].tags))
        received = [u for u in users if has_tag(receipts, fleet.secrets[u], RECEIVED, call)]
        assert received == cohort[:3]
        for listed in map(base64.b64decode, (tags, receipts)):
            each = [listed[first : first + 6] for first in range(0, len(listed), 6)]
            assert each == sorted(each)
            seen += each
    assert len(lengths) == 1
    assert len(set(seen)) == len(seen)  # so no device can be followed from one list to another


def test_a_cohort_of_fixed_size_is_hidden_when_the_roster_is_smaller_than_declared(fleet):
    fleet.board.users_per_round, lengths = 70, set()
    for size in (60, 70):
        fleet.board.open(list(fleet.secrets)[:size], 30, may_close_early=False)
        lengths.add(len(fleet.notice().call.tags))
    assert len(lengths) == 1


@pytest.mark.parametrize(("enrolled", "share"), [(120, 0.05), (10_000, 0.05), (10**6, 0.005)])
def test_a_cohort_all_but_never_outgrows_the_list(enrolled, share):
    length = pacing.most_wanted(enrolled, enrolled * share)
    assert binom.sf(length, enrolled, share) < 1e-18 < binom.sf(0.6 * length, enrolled, share)


def test_files_give_the_instruction_back_and_old_ones_go(fleet):
    fleet.board.open([], 30, may_close_early=False)
    name = fleet.notice().call.instruction
    content = read_files(name, fleet.download)
    assert (content.records, list(content.arrays)) == (CONTENT.records, ["b", "a"])
    with pytest.raises(InputError, match="damaged"):
        read_files(name, lambda name: fleet.download(name)[:-1])
    fleet.board.show_model(wire.Plain({}, {"a": np.ones(1, "f4")}))
    fleet.board.show_model(wire.Plain({}, {"a": np.ones(2, "f4")}))
    assert len(list(fleet.server.served_files.iterdir())) == 2


@pytest.mark.parametrize(
    ("cohort", "parameters", "deadline", "reason"),
    [(500, 60_000, 120, None), (5000, 60_000, 120, "5,000 updates"), (5, 10**7, 120, "1 Mbit/s")],
)
def test_a_round_that_cannot_fit_is_foreseen(cohort, parameters, deadline, reason):
    found = list(pacing.misfits(10_000, cohort, parameters, deadline))
    assert [reason in sentence for sentence in found] == ([True] if reason else [])


@pytest.mark.parametrize("size", [0, 3, wire.PIECE_BYTES, 3 * wire.PIECE_BYTES + 1])
def test_a_large_update_travels_in_distinct_pieces(size):
    pieces = [ConfigRecord(one) for one in wire.in_pieces({"update": bytes(size), "weight": 1.0})]
    assert max(len(piece["update"]) for piece in pieces) <= wire.PIECE_BYTES
    assert len({piece.object_id for piece in pieces}) == len(pieces)
    whole = wire.from_pieces(pieces)["reply"]
    assert (whole["update"], whole["weight"]) == (bytes(size), 1.0)


def test_an_upload_of_too_many_pieces_is_not_read_and_an_expired_one_is_no_reply():
    client = mock.Mock(**{"PullObject.return_value.object_found": False})

    def fetch(pieces):
        leaves = [ObjectTree(object_id=str(number)) for number in range(pieces)]
        return Exchange(client, 1, 2)._fetch(ObjectTree(children=[ObjectTree(children=leaves)]))

    assert (len(fetch(3)), client.PullObject.call_count) == (0, 0)
    assert fetch(2) is None


@pytest.mark.parametrize("jump", [-86_400, 86_400])
def test_a_device_with_a_wrong_clock_signs_the_servers_time(jump, monkeypatch):
    def server(request):
        status = 200 if signer_of(request.headers) else 401
        return httpx.Response(status, content=b"ok", headers={"date": formatdate(usegmt=True)})

    with monkeypatch.context() as wrong:
        wrong.setattr(time, "time", lambda now=time.time(): now + jump)  # noqa: B008
        connection = Connection("localhost:1", None, new_key())
    client = httpx.Client(base_url="https://localhost:1", transport=httpx.MockTransport(server))
    assert Session(connection, client).post("/v1/goodbye") == b"ok"


def test_a_device_trains_once_and_sends_again_after_a_lost_connection_or_a_restart(
    fleet, monkeypatch
):
    user, events = next(iter(fleet.secrets)), []
    session = SimpleNamespace(
        hello=lambda: fleet.welcome(user),
        notice=lambda: (fleet.notice(), fleet.secret[0]),
        download=fleet.download,
        post=None,
    )
    connection = SimpleNamespace(
        session=lambda: nullcontext(session), now=lambda: time.time() + 10, public_key=b""
    )
    participant = SimpleNamespace(
        answer=lambda content, call: events.append("trained") or {"update": b"1234"},
        uploaded=lambda call: events.append("uploaded"),
        settle=lambda call, accepted: events.append(accepted),
    )

    def deliver(*arguments):
        events.append(json.dumps(list(arguments[-1]["update"])))
        if len(events) == 2:
            raise httpx.ReadError("lost")

    monkeypatch.setattr(watch, "deliver", deliver)
    device = watch.Watch(connection, participant, lambda: events.append("hello"))
    device.say_hello()
    fleet.board.open([], 3600, may_close_early=False)
    device.look()
    assert not events
    call = fleet.board.open([user], 3600, may_close_early=False)
    for _ in range(3):
        device.look()
    fleet.secret[0] = b"after a restart"
    fleet.board.renew()
    device.look()
    assert set(events[4:]) == {"hello"}
    del events[5:]
    device.say_hello()
    device.look()
    fleet.board.close(call, [user])
    device.look()
    sent = "[49, 50, 51, 52]"
    assert events == ["trained", sent, sent, "uploaded", "hello", sent, "uploaded", True]
