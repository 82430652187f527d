"""Finding out, before any charge, whether the devices can take part.

Up to 32 of the online devices are greeted, by a draw that has nothing to do with any cohort. An
answer depends on a device's software, model, helper and policy, never on its user's data, so
neither does a warning or a refusal.
"""

import random
from collections import Counter
from collections.abc import Callable, Sequence

from flwr.app import RecordDict
from flwr.serverapp import Grid

from fedpriv.errors import InputError, warn
from fedpriv.federation import wire
from fedpriv.federation.messages import instruction
from fedpriv.federation.populations.devices import Announce, announce_nothing
from fedpriv.federation.turns import Terms
from fedpriv.training.hooks.spec import NO_HOOKS, Hooks

_GROUP = "0 (the server's greeting)"  # the first release writes this into its log as the round
_MOST_GREETED = 32


def greet(
    grid: Grid,
    task: str,
    sizes: Sequence[int],
    expected: float,
    say: Callable[[str], None],
    hooks: Hooks = NO_HOOKS,
    announce: Announce = announce_nothing,
    terms: Terms | None = None,
    helper_key: bytes | None = None,
) -> None:
    """Return once some device has answered. Warn if some cannot take part, and refuse if most.

    `expected` is the number of devices that a round needs online in order to be full.
    """
    states, version = Counter[str](), wire.version_for(hooks.names, masked=helper_key is not None)
    while not states:
        online = list(grid.get_node_ids())
        greeted = random.SystemRandom().sample(online, min(len(online), _MOST_GREETED))
        content = wire.write_greeting(task, sizes, hooks.names)
        if terms is not None:
            wire.state_terms(content, terms)
        if helper_key is not None:
            wire.name_helper(content, helper_key)
        announce(wire.Plain.of(content), _GROUP, 0.0)
        greetings = [instruction(RecordDict(dict(content)), key, _GROUP) for key in greeted]
        replies = grid.send_and_receive(greetings)
        states.update(wire.read_answer(reply.content, version) for reply in replies)
        if not states:
            say("No device has answered the greeting. No round is charged until one does.")
    causes = {
        wire.OTHER_VERSION: (
            f"cannot read this server's messages, which are of version {version}. Install the "
            "server's release of fedpriv on them"
        ),
        wire.OTHER_MODEL: (
            "have another model than the server. Give the same `task` to the run and to every "
            "device, or to none, and give every device the kind of `data` that the run trains on"
        ),
        wire.OTHER_HOOKS: (
            "have other hooks than the run, or ones that fail. Give the same functions as "
            "`client_optimizer`, `local_update` and `update_transform` to the run and to every "
            "device"
        ),
        wire.OTHER_HELPER: (
            "have a helper that the server lacks, or lack the server's. Give the same helper.json "
            "to the server and to every device, with 'fedpriv deploy helper use'"
        ),
        wire.FORBIDDEN: (
            "have a policy that forbids this run's `clip_norm` or its noise. Lower the first, or "
            "raise the second"
        ),
    }
    found = [cause for state, cause in causes.items() if states[state]]
    advice = f"They {'. Others '.join(found)}. Each device's own log says more."
    if 2 * states[wire.READY] < states.total():
        raise InputError(f"Most online devices cannot take part, so no round was begun. {advice}")
    if found:
        warn(f"Some online devices will add nothing. {advice}")
    if 2 * len(online) < expected:
        warn(
            f"Fewer than half of the {expected:,.0f} devices that a round counts on are online. "
            "The model's steps shrink in proportion, but the noise does not."
        )
