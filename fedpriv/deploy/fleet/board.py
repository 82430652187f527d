"""The run's side of the notice: posting each round, and the files that go with it."""

import os
import time
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fedpriv.deploy.fleet import pacing
from fedpriv.deploy.fleet.instruction_files import write_files
from fedpriv.deploy.fleet.notice import (
    RECEIVED,
    WANTED,
    Call,
    Notice,
    Receipts,
    device_secret,
    secret_name,
    write_tags,
)
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.durable import replace_file
from fedpriv.federation import wire
from fedpriv.federation.link.superlink import Unreachable
from fedpriv.runs.store.documents import write_document

_KEPT_RECEIPTS = 2


class NoticeBoard:
    """Writes what nginx serves. No file holds anything from which a cohort could be read."""

    def __init__(self, folder: ServerFolder, current_secret: Callable[[], bytes]) -> None:
        """`current_secret` asks the server, and raises `Unreachable` while that is down."""
        self.users_per_round = 0.0
        self._folder, self._current_secret = folder, current_secret
        self._server_secret = os.urandom(32)  # until the server has answered
        self._notice = Notice()
        self._round, self._instruction = "", ""
        self._share, self._parameters = 1.0, 0
        self._files: dict[str, Collection[str]] = {}  # the names that each instruction needs
        self._keys: dict[int, bytes] = {}  # as the roster was when the call opened
        self._wanted: Collection[int] = ()
        self._length = 0
        folder.served_files.mkdir(0o700, parents=True, exist_ok=True)

    def stage(self, content: wire.Plain, name: str, share: float) -> None:
        """Prepare the next call, for which each device is wanted with the chance `share`."""
        self._instruction, files = write_files(content)
        for file, data in files.items():
            if not (path := self._folder.served_files / file).exists():
                replace_file(path, data, secret=True)
        self._files[self._instruction] = list(files)
        self._round, self._share = name, share
        self._parameters = sum(array.size for array in content.arrays.values())
        if content.arrays:
            self._notice = replace(self._notice, latest=self._instruction)

    def open(self, wanted: Collection[int], seconds: float, *, may_close_early: bool) -> str:
        """Post the staged call for these devices, and return its id."""
        self._keys, self._wanted = self._folder.node_keys(), wanted
        enrolled = len(self._keys)
        cohort = enrolled * self._share
        if self._parameters:  # DP-FTRL fills its cohorts, however the roster has shrunk
            cohort = max(cohort, self.users_per_round)
        self._length = pacing.most_wanted(enrolled, cohort)
        with suppress(Unreachable):
            self._server_secret = self._current_secret()
        name, now = uuid.uuid4().hex, time.time()
        call = Call(
            id=name,
            round=self._round,
            opens=int(now),
            closes=int(now + seconds) + 1,
            spread=pacing.spread_seconds(cohort, self._parameters, seconds),
            may_close_early=may_close_early,
            instruction=self._instruction,
            **self._tags(wanted, WANTED, name),
        )
        self._post(replace(self._notice, call=call))
        return name

    def renew(self) -> None:
        """Post the open call again if the server has restarted, and so has another secret."""
        self._server_secret, call = self._current_secret(), self._notice.call
        if call is not None and call.secret_name != secret_name(self._server_secret):
            tags: dict[str, Any] = self._tags(self._wanted, WANTED, call.id)
            self._post(replace(self._notice, call=replace(call, **tags)))

    def close(self, call: str, answered: Collection[int]) -> None:
        """End the call, and let each device that answered in time find that out."""
        closed = Receipts(id=call, **self._tags(answered, RECEIVED, call))
        receipts = [*self._notice.receipts, closed][-_KEPT_RECEIPTS:]
        self._post(replace(self._notice, call=None, receipts=receipts))

    def _tags(self, chosen: Collection[int], purpose: str, call: str) -> dict[str, str]:
        secret = self._server_secret
        secrets = {user: device_secret(secret, key) for user, key in self._keys.items()}
        tags = write_tags(secrets, chosen, purpose, call, self._length)
        return {"secret_name": secret_name(secret), "tags": tags}

    def show_model(self, content: wire.Plain) -> None:
        """Offer a model for devices to use. A round that trains it then has little to write."""
        self.stage(content, "", 1.0)
        self._post(self._notice)

    def _post(self, notice: Notice) -> None:
        self._notice = notice
        write_document(self._folder.notice, notice, secret=True)
        if notice.latest is None:  # an earlier run's files go only when this one has a model
            return
        current = {notice.latest, self._instruction}
        self._files = {name: self._files[name] for name in current}
        needed = {name for names in self._files.values() for name in names}
        for file in self._folder.served_files.iterdir():
            if file.name not in needed:
                file.unlink()
