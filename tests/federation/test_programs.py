"""Flower's own handlers, as a deployment's programs leave them: they record nothing of a cohort."""

from unittest.mock import patch

import pytest
from flwr.app import RecordDict
from flwr.app.message import Message
from flwr.common.serde import message_to_proto
from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.proto.message_pb2 import ObjectTree
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.servicer.fleet import fleet_handlers
from flwr.supernode import start_client_internal
from flwr.supernode.nodestate.in_memory_nodestate import InMemoryNodeState, TimeEntry

from fedpriv.federation.link import programs
from fedpriv.federation.messages import instruction


@pytest.fixture
def asked(monkeypatch):
    """Start both programs as far as Flower's entry points, and return a message to a device."""
    monkeypatch.setattr("flwr.superlink.cli.flower_superlink", lambda: None)
    monkeypatch.setattr("flwr.supernode.cli.flower_supernode", lambda: None)
    programs.superlink(lambda key: True)
    programs.supernode()
    message = instruction(RecordDict(), 2, "1")
    message.metadata.__dict__["_message_id"] = "asked"
    yield message
    patch.stopall()


@pytest.mark.parametrize("total", ["bytes_recv", "bytes_sent", "clientapp_runtime"])
def test_a_reply_changes_none_of_the_totals_that_any_device_can_read(asked, total):
    state = InMemoryLinkState(NoOpFederationManager(), InMemoryObjectStore())
    run = state.create_run("", "", "", {}, NOOP_FEDERATION_ID, None, "", TaskType.SERVER_APP)
    task = state.get_run_info(run_ids=[run])[0].primary_task_id
    state.claim_task(task)
    state.activate_task(task)
    asked.metadata.__dict__["_run_id"] = run
    reply = Message(RecordDict(), reply_to=asked)
    request = PushMessagesRequest(
        messages_list=[message_to_proto(reply)],
        message_object_trees=[ObjectTree(object_id=reply.object_id)],
        clientapp_runtime_list=[7.0],
    )
    fleet_handlers.push_messages(request, state)
    assert getattr(state.get_run_info(run_ids=[run])[0], total) == 0


def test_a_device_does_not_report_how_long_it_trained(asked):
    state = InMemoryNodeState(store := InMemoryObjectStore())
    state.store_message(asked)  # Flower forgets the times of a message that it does not hold
    state.record_message_processing_start("asked")
    began = state.time_store["asked"].starting_at
    state.time_store["asked"] = TimeEntry(starting_at=began, finished_at=began + 7)
    start_client_internal._insert_message(Message(RecordDict(), reply_to=asked), state, store)
    reported = []

    def send(message, tree, seconds):
        reported.append(seconds)
        return set(), "session"

    start_client_internal._push_messages(state, store, send, lambda *_: None)
    assert reported == [0]
