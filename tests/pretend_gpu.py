"""A second device for a machine that has only a CPU.

Its tensors claim to be on "meta", and hold CPU tensors. As on a GPU, they do not mix with the
host's, and numpy cannot read them. Every copy between the two is recorded.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = "meta"
aten = torch.ops.aten


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
        )
        tensor.values_ = values
        return tensor

    def __deepcopy__(self, memo):
        return self.detach().clone().requires_grad_(self.requires_grad)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("this tensor has outlived its PretendGpu")


class PretendGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.uploads, self.downloads = [], []  # the number of values in each
        self.kernels = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        is_from_device = any(isinstance(x, Remote) for x in tensors)
        target = kwargs.get("device")
        is_to_device = is_from_device if target is None else torch.device(target).type == DEVICE
        if not (is_from_device or is_to_device):
            return func(*args, **kwargs)
        if func is aten._to_copy.default and is_from_device != is_to_device:
            (self.uploads if is_to_device else self.downloads).append(args[0].numel())
        elif func in (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default):
            self.downloads.append(1)
        elif any(not isinstance(x, Remote) and x.dim() for x in tensors):
            raise RuntimeError(f"{func} expected all tensors to be on the same device")
        self.kernels += not func.is_view
        on_host = kwargs if target is None else kwargs | {"device": "cpu"}
        plain_args, plain_kwargs = tree_map_only(Remote, lambda x: x.values_, (args, on_host))
        result = func(*plain_args, **plain_kwargs)
        if not is_to_device or result is None:
            return result
        result = tree_map_only(torch.Tensor, Remote, result)
        return return_and_correct_aliasing(func, args, kwargs, result)
