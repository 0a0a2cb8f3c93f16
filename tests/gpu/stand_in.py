"""A device for machines without a GPU. Its tensors hold real values, and claim to be on "meta".

Like CUDA, it raises when an operation mixes devices, and its tensors do not convert to NumPy. It
counts operations, and the calls that would make the host wait. It has no streams and no NCCL.
"""

import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.nn.utils import clip_grad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE, HOST = torch.device("meta"), torch.device("cpu")

_aten = torch.ops.aten
_MAY_MIX = {_aten.copy_, _aten._to_copy, _aten.index, _aten.index_put_}
_TAKE_NO_HOST_SCALAR = ("cat", "stack", "_foreach", "_fused")
_NEED_VALUES = {_aten._local_scalar_dense, _aten.nonzero, _aten.masked_select, _aten.equal}


@dataclass
class Counts:
    operations: int = 0
    syncs: list[str] = field(default_factory=list)

    def clear(self):
        self.operations, self.syncs = 0, []


counts = Counts()


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})

    def __repr__(self):
        return f"DeviceTensor({self.on_host})"

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(twin, self.requires_grad) if is_parameter else twin

    def get_device(self):
        return 0

    def tolist(self):
        counts.syncs.append("tolist")
        return self.on_host.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("A tensor on the device does not convert to NumPy.")
        return self.detach().cpu().numpy()


def _run(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    has_device_input = any(isinstance(each, DeviceTensor) for each in tensors)
    wanted = kwargs.get("device") or (DEVICE if has_device_input else HOST)
    if not has_device_input and wanted != DEVICE:
        return operation(*args, **kwargs)
    if has_device_input:
        _check(operation, args, tensors)
    _count(operation, args, wanted)
    host_args, host_kwargs = tree_map_only(DeviceTensor, lambda x: x.on_host, (args, kwargs))
    if "device" in kwargs:
        host_kwargs = {**host_kwargs, "device": HOST}
    returned = operation(*host_args, **host_kwargs)
    schema = operation._schema
    if schema.returns and schema.arguments and schema.arguments[0].is_write:
        return args[0]
    return tree_map_only(torch.Tensor, DeviceTensor, returned) if wanted == DEVICE else returned


def _check(operation, args, tensors):
    name = operation.overloadpacket.__name__
    on_host = [each for each in tensors if not isinstance(each, DeviceTensor)]
    if not name.startswith(_TAKE_NO_HOST_SCALAR):
        on_host = [each for each in on_host if each.ndim]
    if on_host and operation.overloadpacket not in _MAY_MIX:
        raise RuntimeError(f"{name} has tensors on the device and on the host.")
    if name.startswith("_fused_adam"):  # As the kernels of older releases, on a size of 1 too.
        for group in zip(*args[:4], strict=True):
            if len({each.stride() for each in group}) > 1:
                raise RuntimeError("Weights, gradients and moments must have the same strides.")


def _count(operation, args, wanted):
    kind = operation.overloadpacket
    counts.operations += not operation.is_view
    is_by_mask = kind is _aten.index and any(
        i is not None and i.dtype == torch.bool for i in args[1]
    )
    is_copy_out = kind is _aten.copy_ and not isinstance(args[0], DeviceTensor)
    if kind in _NEED_VALUES or is_by_mask or is_copy_out or wanted != DEVICE:
        counts.syncs.append(kind.__name__)


class _Mode(TorchDispatchMode):
    """Also catches the operations that only make a tensor on the device."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


def _tensor(data, *, device=None, make=torch.tensor, **options):
    """`torch.tensor` fills a tensor on "meta" with nothing, below the dispatcher."""
    return make(data, **options).to(device or HOST)


@contextmanager
def standing_in():
    """Make `DEVICE` work in this thread. PyTorch knows no fast path and no autocast for "meta"."""
    with ExitStack() as stack:
        for owner, name, value in (
            (clip_grad, "_has_foreach_support", lambda *_, **__: True),
            (clip_grad, "_device_has_foreach_support", lambda *_: True),
            (sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_: None),
            (torch, "tensor", _tensor),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.enter_context(_Mode())
        counts.clear()
        yield DEVICE
