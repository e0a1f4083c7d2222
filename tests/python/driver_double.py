"""CPU tensors that hostadam takes for CUDA tensors, on the test double of the driver.

torch's own operations on them run at once, on the host. hostadam sees only device addresses, which
fault if it reads them, so every byte it updates has gone through the pipeline.
"""

import ctypes
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

BUILD = Path(os.environ.get("HOSTADAM_BUILD_DIR", Path(__file__).parents[2] / "build/native"))
LIBRARY = BUILD / "tests/libdriver_double.so"
os.environ["HOSTADAM_CUDA_DRIVER"] = str(LIBRARY)

OUT_OF_MEMORY = 2
ILLEGAL_ADDRESS = 700

_lib = ctypes.CDLL(str(LIBRARY))
_lib.double_adopt.restype = _lib.double_exchange_api.restype = ctypes.c_void_p
_pointer, _size = ctypes.c_void_p, ctypes.c_size_t


class _Config(ctypes.Structure):
    _fields_ = (
        ("download_jitter_us", ctypes.c_double),
        ("upload_jitter_us", ctypes.c_double),
        ("link_gb_per_s", ctypes.c_double),
        ("copy_us", ctypes.c_double),
        ("call_us", ctypes.c_double),
        ("batch_entry_us", ctypes.c_double),
        ("skip_bytes", ctypes.c_int32),
        ("refuse_batches", ctypes.c_int32),
    )


class Counts(ctypes.Structure):
    _fields_ = (
        ("calls", ctypes.c_int64),
        ("copy_calls", ctypes.c_int64),
        ("downloaded_bytes", ctypes.c_int64),
        ("uploaded_bytes", ctypes.c_int64),
        ("download_us", ctypes.c_double),
        ("upload_us", ctypes.c_double),
        ("violations", ctypes.c_int64),
        ("pinned_bytes", ctypes.c_int64),
        ("streams", ctypes.c_int64),
        ("events", ctypes.c_int64),
        ("context_references", ctypes.c_int64),
        ("queued_operations", ctypes.c_int64),
    )


def configure(**settings: float) -> None:
    """Takes the fields of DoubleConfig in control.h, and zeroes the counts."""
    _lib.double_configure(ctypes.byref(_Config(**settings)))


def counts() -> Counts:
    result = Counts()
    _lib.double_counts(ctypes.byref(result))
    return result


def fail(symbol: str, nth: int, result: int) -> None:
    """An empty `symbol` counts every call."""
    _lib.double_fail(symbol.encode(), ctypes.c_int64(nth), result)


def _exchange_capsule() -> Any:
    api, name = ctypes.pythonapi, ctypes.c_char_p(b"dlpack_exchange_api")
    api.PyCapsule_GetPointer.restype = _pointer
    api.PyCapsule_New.restype = ctypes.py_object
    torchs = ctypes.py_object(Tensor.__dlpack_c_exchange_api__)
    table = _lib.double_exchange_api(_pointer(api.PyCapsule_GetPointer(torchs, name)))
    return api.PyCapsule_New(_pointer(table), name, None)


def _locate(tensor: Tensor) -> tuple[int, ctypes.c_void_p]:
    address = _pointer()
    return _lib.double_locate(_pointer(tensor.data_ptr()), ctypes.byref(address)), address


class DeviceTensor(Tensor):
    __dlpack_c_exchange_api__ = _exchange_capsule()
    __torch_function__ = torch._C._disabled_torch_function_impl

    def new_empty_strided(self, *args: Any, **kwargs: Any) -> Tensor:
        return adopt(super().new_empty_strided(*args, **kwargs), _locate(self)[0])


def adopt(tensor: Tensor, device: int = 0) -> Tensor:
    """The same memory, as an allocation on `device` for as long as its storage lives."""
    storage = tensor.untyped_storage()
    if storage.nbytes() and _locate(tensor)[0] < 0:
        address = _lib.double_adopt(_pointer(storage.data_ptr()), _size(storage.nbytes()), device)
        weakref.finalize(storage, _lib.cuMemFree_v2, _pointer(address))
    return Tensor._make_subclass(DeviceTensor, tensor.detach())


def move(model: torch.nn.Module) -> torch.nn.Module:
    """Puts the parameters on the device, and each gradient too as autograd produces it."""

    def adopt_gradient(param: Tensor) -> None:
        if type(param.grad) is Tensor:
            param.grad = adopt(param.grad)

    moved: dict[int, Tensor] = {}
    for module in model.modules():
        for name, param in module._parameters.items():
            if param is not None and id(param) not in moved:
                twin = moved[id(param)] = adopt(param).requires_grad_()
                twin._is_param, twin.origin = True, param
                twin.register_post_accumulate_grad_hook(adopt_gradient)
            module._parameters[name] = moved.get(id(param))
    return model


def _call(name: str, *args: Any) -> None:
    if result := getattr(_lib, name)(*args):
        raise RuntimeError(f"{name} gave {result}")


@contextmanager
def current_stream() -> Iterator[ctypes.c_void_p]:
    """Makes a new stream of device 0 current."""
    context, stream = _pointer(), _pointer()
    _call("cuInit", 0)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    _call("cuCtxPushCurrent_v2", context)
    _call("cuStreamCreate", ctypes.byref(stream), 1)
    _lib.double_set_current_stream(0, stream)
    try:
        yield stream
    finally:
        _lib.double_set_current_stream(0, None)
        _call("cuStreamDestroy_v2", stream)
        _call("cuCtxPopCurrent_v2", ctypes.byref(context))
        _call("cuDevicePrimaryCtxRelease_v2", 0)


def compute(stream: ctypes.c_void_p, seconds: float) -> None:
    _call("double_compute", stream, ctypes.c_double(seconds * 1e6))


def synchronize(stream: ctypes.c_void_p) -> None:
    _call("cuStreamSynchronize", stream)


@contextmanager
def side_stream() -> Iterator[Any]:
    """Yields a function that queues a late copy on a new current stream."""
    with current_stream() as stream:

        def copy_late(target: Tensor, source: Tensor) -> None:
            compute(stream, 0.02)
            host = _pointer(source.data_ptr())
            _call("cuMemcpyHtoDAsync_v2", _locate(target)[1], host, _size(source.nbytes), stream)

        yield copy_late
