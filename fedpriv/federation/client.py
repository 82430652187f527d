"""The ClientApp that every simulation node and every device runs."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedpriv.errors import InputError
from fedpriv.federation import wire
from fedpriv.federation.link.message_internals import set_message_id, train_message
from fedpriv.federation.masked_turns import MaskedTurns, Vector
from fedpriv.federation.messages import view_record
from fedpriv.federation.partial_sums import add_sums, write_sum
from fedpriv.federation.shards import Shard
from fedpriv.federation.tree import Branch
from fedpriv.federation.turns import ForbiddenError, Owner, Turn, TurnLimits
from fedpriv.privacy.clipping import ClippedSum, user_weight
from fedpriv.privacy.secure_aggregation.sealing import key_bytes
from fedpriv.training.cohort import sum_updates
from fedpriv.training.hooks.spec import NO_HOOKS, Hooks, OtherHooksError
from fedpriv.training.layout import Layout
from fedpriv.training.recipe import Trainer


class _OtherHelperError(InputError):
    pass


_STATES: dict[type, str] = {
    wire.VersionError: wire.OTHER_VERSION,
    OtherHooksError: wire.OTHER_HOOKS,
    _OtherHelperError: wire.OTHER_HELPER,
    ForbiddenError: wire.FORBIDDEN,
}


FindTrainer = Callable[[str, Hooks], Trainer]
# Sends messages to other nodes at once, and returns their replies as they come.
Relay = Callable[[list[Message]], Iterable[Message]]


def create_client_app(
    find_trainer: FindTrainer,
    owner: Owner | None = None,
    hooks: Hooks = NO_HOOKS,
    relay: Relay | None = None,
    limits: TurnLimits | None = None,
    masked: MaskedTurns | None = None,
) -> ClientApp:
    """Return an app that trains the users of a shard and clips their updates.

    `find_trainer` gets the server's description of the task. A simulation node answers with its
    sum, which includes those of the nodes that it reaches through `relay`. A device, which has an
    `owner`, answers with its one update or with filler of that size. It runs the `hooks` that it
    was started with, and never any that a message names, and keeps to the owner's `limits`.
    With a helper, every answer but that to a greeting is `masked`'s.
    """
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        if owner is None:
            shard = Shard.from_record(message.content.config_records["shard"])
            content = _branch_sum(find_trainer(shard.task, hooks), message, shard, relay)
            return Message(content, reply_to=message)
        if wire.is_greeting(message.content):
            state = _readiness(message.content, owner, hooks, limits, masked)
            return Message(wire.write_answer(state), reply_to=message)
        if masked is not None:
            training = partial(_update_to_mask, find_trainer, message, hooks)
            return Message(masked.reply(message, training), reply_to=message)
        try:
            content = _own_update(find_trainer, message, owner, hooks, limits)
        except Exception as error:  # Flower would send its text to the server
            cause = str(error) or repr(error)
            owner.tell(f"Round {message.metadata.group_id}: sending nothing but filler. {cause}")
            content = wire.write_filler(message.content)
        return Message(content, reply_to=message)

    return app


def answer_plain(app: ClientApp, content: wire.Plain, round_name: str, call: str) -> wire.Reply:
    """Run a device's app on an instruction that came as files, for this call of the notice."""
    records = content.content()
    records["notice"] = ConfigRecord({"call": call})
    message = train_message(records, run=0, sender=0, node=0, group=round_name)
    set_message_id(message, call)
    return dict(app(message, Context(0, 0, {}, RecordDict(), {})).content.config_records["reply"])


def _branch_sum(
    trainer: Trainer, message: Message, shard: Shard, relay: Relay | None
) -> RecordDict:
    """Return the sum of this node's shard and of whichever shards below it come back.

    No sum outlasts the call, so a message that is delivered twice gives the same reply twice.
    """
    branch = Branch.from_message(message, shard)
    replies: Iterable[Message] = ()
    if branch.children and relay is not None:
        arrays, group = message.content.array_records["arrays"], message.metadata.group_id
        replies = relay([child.message(arrays, shard, group) for child in branch.children])
    total = _train(trainer, message, shard, shard.weight_cap)
    awaited = (below.shard_id for child in branch.children for below in child.walk())
    return write_sum(total, [branch.shard_id, *add_sums(total, replies, awaited)])


def _readiness(
    greeting: RecordDict,
    owner: Owner,
    hooks: Hooks,
    limits: TurnLimits | None,
    masked: MaskedTurns | None,
) -> str:
    try:
        task, sizes = wire.read_greeting(greeting)
        if not wire.names_helper(greeting, None if masked is None else key_bytes(masked.helper)):
            raise _OtherHelperError(
                "The server has a helper, and this device has none. Get helper.json from the "
                "helper's operator, and give it to 'fedpriv deploy helper use'."
                if masked is None
                else "The server does not use this device's helper. Tell the server's operator."
            )
        hooks.as_asked(wire.read_hooks(greeting))
        if (own := owner.sizes(task)) != sizes:
            raise InputError(
                f"The server's model has {sum(sizes):,} parameters in {len(sizes)} tensors, and "
                f"this device's is another, with {sum(own):,} in {len(own)}. Give both the same "
                "`task`, or neither."
            )
        if limits is not None and (terms := wire.stated_terms(greeting)):
            limits.check_terms(terms)
        if hooks.functions:
            from fedpriv.training.hooks.copies import try_without_data  # which needs torch

            try_without_data(hooks, sum(sizes))
    except Exception as error:
        owner.tell(f"A run is starting, and this device cannot take part. {error}")
        return _STATES.get(type(error), wire.OTHER_MODEL)
    owner.tell("A run is starting, with a model that this device can train.")
    return wire.READY


def _own_update(
    find_trainer: FindTrainer,
    message: Message,
    owner: Owner,
    hooks: Hooks,
    limits: TurnLimits | None,
) -> RecordDict:
    shard, ftrl = wire.read_instruction(message.content)
    clipping = shard.recipe.clipping
    if wire.is_masked(message.content):
        raise InputError("The server asks for a masked update, and this device has no helper.")
    if ftrl is not None and ftrl["noise_multiplier"] and clipping.mode == "none":
        raise InputError("The server states DP-FTRL's noise, which hides no unclipped update.")
    model = message.content.array_records["arrays"]
    own = Turn(
        round=message.metadata.group_id,
        call=wire.call_of(message.content),
        clip_norm=None if clipping.mode == "none" else clipping.clip_norm,
        noise_multiplier=wire.declared_noise(message.content),
        values=sum(Layout.of(view_record(model)).sizes),
        fingerprint="",
    )
    if limits is not None:  # also before training, whose duration tells of the data
        limits.check(own)
    total, weight = _train_own_user(find_trainer, message, shard, hooks)
    exchanged = f"{model.object_id} {shard} {weight}".encode() + total.total.tobytes()
    own = replace(own, fingerprint=hashlib.sha256(exchanged).hexdigest())
    if limits is not None:
        limits.check(own)
    turn = "The server states no limit on turns."
    if ftrl is not None:
        owner.admit(ftrl, own.fingerprint)
        turn = f"It is for step {ftrl['step']} of the DP-FTRL mechanism {ftrl['id']}."
    if limits is not None:
        limits.record(own)
    update = f"the clipped update, of norm at most {clipping.clip_norm:g}"
    if clipping.mode == "none":
        update = "the update WITHOUT CLIPPING, as the server asks"
    owner.tell(f"Round {message.metadata.group_id}: sending {update}. {turn}")
    return wire.write_update(message.content, total.total, weight, total.votes > 0)


def _update_to_mask(find_trainer: FindTrainer, message: Message, hooks: Hooks) -> Vector:
    shard, _ = wire.read_instruction(message.content)
    total, weight = _train_own_user(find_trainer, message, shard, hooks)
    return total.total * (weight / shard.recipe.clipping.clip_norm)


def _train_own_user(
    find_trainer: FindTrainer, message: Message, shard: Shard, hooks: Hooks
) -> tuple[ClippedSum, float]:
    """Return a device's clipped update, and the weight that it is still to be given."""
    trainer = find_trainer(shard.task, hooks.as_asked(wire.read_hooks(message.content)))
    total = _train(trainer, message, shard, None)
    if not total.nonprivate_users:
        raise ValueError("Training gave no finite update; check the data and the server's model.")
    return total, user_weight(trainer.examples(0), shard.weight_cap)


def _train(
    trainer: Trainer, message: Message, shard: Shard, weight_cap: float | None
) -> ClippedSum:
    arrays = view_record(message.content.array_records["arrays"])
    layout = Layout.of(arrays)
    start = layout.flatten(arrays, np.float32)
    return sum_updates(
        trainer,
        start,
        layout.sizes,
        shard.users,
        shard.recipe,
        weight_cap=weight_cap,
        local_seed=shard.local_seed,
    )
