"""`fedpriv.simulate` on a workload, as your own Task or through the `images` preset.

A round includes Ray, the float64 clip and sum, secret noise and accounting.
"""

import io
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import fedpriv
from experiments.benchmarks import own_workloads as shared
from fedpriv.federation.state import ServerState


def write_images(path: Path, workload: shared.Workload) -> None:
    """Write the users' examples as a table of PNG files."""
    rows = []
    for user, (inputs, targets) in enumerate(workload.data):
        pixels = (128 + 48 * inputs).clamp(0, 255).permute(0, 2, 3, 1).numpy().astype(np.uint8)
        for image, label in zip(pixels, targets.tolist(), strict=True):
            Image.fromarray(image).save(file := io.BytesIO(), "png")
            rows.append({"image": file.getvalue(), "label": label, "user": user})
    pq.write_table(pa.Table.from_pylist(rows), path)


def main(workload: shared.Workload, workers: int, way: str) -> None:
    settings: dict[str, Any] = {
        "rounds": 1 + workload.rounds,
        "users_per_round": workload.users,
        "client_lr": shared.CLIENT_LR,
        "batch_size": workload.batch_size,
        "clip_norm": shared.CLIP_NORM,
        "clip_every_batch": False,
        "noise_multiplier": shared.NOISE_MULTIPLIER,
        "server_optimizer": "plain",
        "workers": workers,
        "quiet": True,
    }
    after_round = ServerState.after

    def timed(*args: Any, **kwargs: Any) -> ServerState:
        shared.end_round()
        return after_round(*args, **kwargs)

    with mock.patch.object(ServerState, "after", timed), tempfile.TemporaryDirectory() as scratch:
        if way == "images":
            write_images(data := Path(scratch, "generated.parquet"), workload)
            fedpriv.simulate(preset="images", network="cnn", data=data, held_out=0, **settings)
        else:
            task = fedpriv.Task(workload.build, workload.data, shared.loss)
            fedpriv.simulate(task, backend=way, **settings)


if __name__ == "__main__":
    given = shared.contender_arguments()
    main(shared.WORKLOADS[given.model], given.workers, given.way)
