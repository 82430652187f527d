"""What the server carries from one round to the next."""

from dataclasses import dataclass, field

import numpy as np

from fedpriv.federation.optimizers import ServerOptimizer
from fedpriv.privacy.clipping import Update
from fedpriv.training.layout import Arrays, Layout


@dataclass(frozen=True, kw_only=True)
class ServerState:
    """The state after a round. It holds released values only, and no random state."""

    round: int = 0
    arrays: Arrays  # the model's trainable parameters
    optimizer: Arrays = field(default_factory=dict)
    adapted_clip_norm: float | None = None  # adaptive clipping's bound for the next round

    @property
    def coordinates(self) -> int:
        """The number of trainable parameters."""
        return sum(array.size for array in self.arrays.values())

    def after(
        self, average: Update, optimizer: ServerOptimizer, lr_factor: float = 1.0
    ) -> "ServerState":
        """Return the state after the round whose average update this is."""
        change, optimizer_state = optimizer.step(average, self.arrays, self.optimizer, lr_factor)
        layout = Layout.of(self.arrays)
        moved = layout.split(np.empty(len(change), np.float32))
        for name, part in layout.split(change).items():
            np.add(self.arrays[name], part, out=moved[name], dtype=np.float64)
        return ServerState(
            round=self.round + 1,
            arrays=moved,
            optimizer=optimizer_state,
        )
