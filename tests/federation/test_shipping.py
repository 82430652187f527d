import pytest
import torch
from torch import nn

from fedpriv.federation.workers.shipping import pack


def test_users_given_as_slices_of_one_tensor_do_not_each_carry_all_of_it(regression):
    inputs = torch.randn(50_000, 2)
    task = regression(data=[(part, part[:, :1]) for part in inputs.split(500)])
    packed = pack(task.trainer(nn.Linear(2, 1)), None, portable=False)
    assert len(packed.pickled) < 2 * inputs.nbytes
    assert packed.open().examples(99) == 500


def test_a_worker_that_fails_its_health_check_never_starts(regression, tmp_path):
    packed = pack(
        regression().trainer(nn.Linear(2, 1)),
        lambda _: (tmp_path / "absent").read_text(),
        portable=False,
    )
    with pytest.raises(FileNotFoundError):
        packed.open()
