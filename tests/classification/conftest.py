"""Generated images, in which class c is a bright row c over noise."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image


def _png(pixels):
    Image.fromarray(np.asarray(pixels, np.uint8)).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


@pytest.fixture(scope="session")
def png():
    return _png


@pytest.fixture(scope="session")
def drawings():
    """Return columns with six 6x6 images of three classes for each of some writers."""

    def draw(writers):
        columns = {"image": [], "writer_id": [], "label": []}
        for writer in writers:
            rng = np.random.default_rng(writer)
            for label in (0, 1, 2) * 2:
                pixels = rng.integers(0, 100, (6, 6))
                pixels[label] = 255
                columns["image"].append(_png(pixels))
                columns["writer_id"].append(f"w{writer}")
                columns["label"].append(label)
        return columns

    return draw


@pytest.fixture
def parquet(tmp_path):
    """Write columns to a file, with `names` as the ClassLabel metadata that `datasets` leaves."""

    def write(columns, name="images.parquet", names=None):
        features = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
        metadata = {"huggingface": json.dumps(features)} if names else None
        pq.write_table(pa.table(columns, metadata=metadata), tmp_path / name)
        return str(tmp_path / name)

    return write


@pytest.fixture
def images(drawings, parquet):
    """Settings of a run that takes a moment: 20 writers train, and 5 others are scored on."""
    return {
        "preset": "images",
        "data": parquet(drawings(range(20)), "train.parquet", ["top", "second", "third"]),
        "test_data": parquet(drawings(range(20, 25)), "test.parquet", ["top", "second", "third"]),
        "network": "logistic",
        "rounds": 2,
        "users_per_round": 10,
        "noise_multiplier": 1.0,
        "accountant": "rdp",
        "workers": 0,
    }


@pytest.fixture
def characters(corpus):
    """Settings of a run on generated text that takes a moment."""
    return {
        "preset": "characters",
        "data": str(corpus),
        "embedding_size": 4,
        "state_size": 8,
        "unroll": 12,
        "tokens_per_user": 48,
        "rounds": 1,
        "users_per_round": 5,
        "noise_multiplier": 1.0,
        "accountant": "rdp",
        "workers": 0,
    }
