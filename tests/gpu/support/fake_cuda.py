"""An emulated CUDA device: CPU tensors that report `cuda:0` and enforce its restrictions.

The code under test takes its GPU branches. As on a real GPU, it fails if it mixes devices,
converts a device tensor to NumPy, or passes host memory to a kernel. Kernel launches and host
synchronisations are counted.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

CUDA_DEVICE = torch.device("cuda", 0)
# These operators return a value, or a data-dependent shape, to the host.
SYNCHRONISING_OPERATORS = {
    "_local_scalar_dense",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "repeat_interleave",
    "unique_consecutive",
    "unique_dim",
}
# These functions accept a mixture of host and device tensors.
MIXED_DEVICE_FUNCTIONS = {
    "__getitem__",
    "__set__",
    "__setitem__",
    "_has_compatible_shallow_copy_type",
    "copy_",
}


@dataclass
class OperationCounts:
    """The numbers of kernel launches and of host synchronisations, by operation name."""

    launches: Counter = field(default_factory=Counter)
    synchronisations: Counter = field(default_factory=Counter)


def collect_tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def is_on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def tag_tensors(values, on_gpu):
    """Record on the storage of each tensor in `values` whether it is on the emulated device."""
    with torch._C.DisableTorchFunction():
        for tensor in collect_tensors(values):
            tensor.untyped_storage().is_on_gpu = on_gpu
    return values


class CountingMode(TorchDispatchMode):
    """Counts the ATen operators on the emulated device, including those of the backward pass."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        result = func(*args, **kwargs)
        inputs = collect_tensors(args, kwargs)
        is_factory_in_backward = not inputs and torch._C._current_graph_task_id() >= 0
        if any(map(is_on_gpu, inputs)) or is_factory_in_backward:
            tag_tensors(result, True)
            self.counts.launches[name] += not (func.is_view or "empty" in name)
            is_mask_index = name == "index" and any(x.dtype == torch.bool for x in inputs[1:])
            self.counts.synchronisations[name] += is_mask_index or (
                name in SYNCHRONISING_OPERATORS and "output_size" not in kwargs
            )
        return result


class DeviceEmulationMode(TorchFunctionMode):
    """Intercepts torch's Python API to emulate device attributes, transfers and device errors."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__":
            overrides = {"device": CUDA_DEVICE, "is_cuda": True, "is_cpu": False}
            attribute = getattr(func.__self__, "__name__", None)
            if attribute in overrides and is_on_gpu(args[0]):
                return overrides[attribute]
            return func(*args)
        if name in ("to", "cpu"):
            return self._transfer_tensor(args[0], args[1:] if name == "to" else ["cpu"], kwargs)
        if name in ("_parse_to", "device", "grad", "backward"):
            return func(*args, **kwargs)

        inputs = collect_tensors(args, kwargs)
        on_gpu = any(map(is_on_gpu, inputs))
        if on_gpu and name in ("numpy", "__array__"):
            raise TypeError("NumPy cannot read a tensor on the GPU")
        if kwargs.get("device") is not None:
            on_gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
            if name == "as_tensor" and inputs:
                device = CUDA_DEVICE if on_gpu else "cpu"
                return self._transfer_tensor(args[0], [device, kwargs.get("dtype")], {})
        elif on_gpu and any(x.dim() and not is_on_gpu(x) for x in inputs):
            indexes_host_tensor = name == "__getitem__" and not is_on_gpu(args[0])
            if name not in MIXED_DEVICE_FUNCTIONS or indexes_host_tensor:
                raise RuntimeError(f"{name} received tensors on both the GPU and the CPU")
            self.counts.synchronisations[name] += 1
            on_gpu = is_on_gpu(args[name == "__set__"])
        if on_gpu and kwargs.get("generator") is not None:
            raise RuntimeError(f"{name} on the GPU received a generator on the CPU")
        if on_gpu and name in ("tolist", "tensor", "as_tensor", "new_tensor"):
            self.counts.synchronisations[name] += 1
        if on_gpu and name == "as_tensor":
            func = torch.tensor  # `as_tensor` would share the memory of a NumPy array.
        return tag_tensors(func(*args, **kwargs), on_gpu)

    def _transfer_tensor(self, tensor, args, kwargs):
        """Emulate `tensor.to(*args, **kwargs)`."""
        copy = kwargs.pop("copy", False)
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        on_gpu = is_on_gpu(tensor) if device is None else device.type == "cuda"
        if args and isinstance(args[0], Tensor):
            on_gpu = is_on_gpu(args[0])
        changes_device = on_gpu != is_on_gpu(tensor)
        is_asynchronous = on_gpu and kwargs.get("non_blocking")
        self.counts.synchronisations["to"] += changes_device and not is_asynchronous
        result = tensor.to(
            dtype or tensor.dtype,
            copy=copy or changes_device,
            memory_format=kwargs.get("memory_format", torch.preserve_format),
        )
        return tag_tensors(result, on_gpu)


@contextmanager
def emulate_cuda():
    """Emulate a GPU and yield its `OperationCounts`. With a real GPU, only yield None."""
    if torch.cuda.is_available():
        yield None
        return
    counts = OperationCounts()
    emulation_mode = DeviceEmulationMode(counts)
    original_launch, original_backward = GridExecutor.__call__, BackwardCFunction.apply

    def launch_kernel(executor, *args, **options):
        if not all(map(is_on_gpu, collect_tensors(args, options))):
            raise ValueError(f"{executor.fn.__name__} received a tensor on the CPU")
        counts.launches[executor.fn.__name__] += 1
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            original_launch(executor, *args, **options)

    def run_backward(*args):
        with emulation_mode:
            return original_backward(*args)

    with ExitStack() as stack:
        for manager in (
            patch.multiple(
                torch.cuda,
                is_available=lambda: True,
                device_count=lambda: 1,
                current_device=lambda: 0,
                get_device_capability=lambda device=None: (9, 0),
                is_current_stream_capturing=lambda: False,
                synchronize=lambda device=None: None,
                device_of=nullcontext,
            ),
            # Optimisers query the accelerator's current stream, which needs a driver.
            patch.object(torch.accelerator, "current_accelerator", return_value=None),
            patch.object(GridExecutor, "__call__", launch_kernel),
            patch.object(BackwardCFunction, "apply", run_backward),
            CountingMode(counts),
            emulation_mode,
        ):
            stack.enter_context(manager)
        yield counts


@contextmanager
def count_cuda_operations():
    """Yield `OperationCounts` that are complete on exit, from a real or an emulated GPU."""
    if not torch.cuda.is_available():
        with emulate_cuda() as counts:
            yield counts
        return
    counts = OperationCounts()
    with profile(
        activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], acc_events=True
    ) as trace:
        yield counts
    for event in trace.events():
        if event.device_type == DeviceType.CUDA:
            if not event.name.startswith(("Memcpy", "Memset")):
                counts.launches[event.name] += 1
        elif event.name.startswith("cuda") and event.name.endswith("Synchronize"):
            counts.synchronisations[event.name] += 1
