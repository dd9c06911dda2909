"""Other libraries' arrays: PyTorch's, and any with DLPack or the CUDA array interface."""

from __future__ import annotations

from sys import modules
from typing import Any

import numpy as np

from anabranch.devices import pytorch
from anabranch.devices.backend import Array, ArrayGroup
from anabranch.devices.device import Device, device_of
from anabranch.devices.errors import DeviceError
from anabranch.devices.registry import ARRAY_LIBRARY, accelerators, load_backend, tensors_on_gpu
from anabranch.devices.structure import ATOMS, find_arrays

DLPACK_CUDA = (2, 13)  # Device memory, and managed memory.


def is_foreign(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic) or device_of(value):
        return False
    return has_dlpack(value) or cuda_interface_of(value) is not None


def _attribute_of(value: object, name: str) -> Any:
    try:  # Past `__getattr__`, which a proxy or a mock answers for any name.
        return object.__getattribute__(value, name)
    except Exception:
        return None


def has_dlpack(value: object) -> bool:
    return not isinstance(value, type) and _attribute_of(value, "__dlpack_device__") is not None


def cuda_interface_of(value: object) -> dict[str, Any] | None:
    return _attribute_of(value, "__cuda_array_interface__")  # type: ignore[no-any-return]


def as_array(value: Any) -> Array:
    """`value` as an array of NumPy or of a device, with no copy unless its meaning needs one."""
    if not is_foreign(value):
        return value if device_of(value) else np.asarray(value)
    if isinstance(value, pytorch.tensor_types()):
        if value.requires_grad and modules["torch"].is_grad_enabled():
            raise TypeError("the tensor requires a gradient: use torch.no_grad(), or detach() it")
        value = value.resolve_neg().resolve_conj()  # Such views read memory with another sign.
        value = value.clone() if value._is_zerotensor() else value  # A gradient with no memory.
    return memory_of(value)


def memory_of(value: Any) -> Array:
    """An array over the memory of another library's."""
    if not has_dlpack(value):
        return load_backend("cuda").array_over(value)
    kind, index = value.__dlpack_device__()
    xp = Device(int(index)).xp if kind in DLPACK_CUDA else np
    if not isinstance(value, pytorch.tensor_types()):
        return xp.from_dlpack(value)
    torch, tensor = modules["torch"], value.detach()
    tensor = tensor.conj() if tensor.is_conj() else tensor
    name = str(tensor.dtype).removeprefix("torch.")
    if not name.startswith(("bfloat", "float8")):
        return xp.from_dlpack(tensor)
    import ml_dtypes

    bits = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.int8)
    return xp.from_dlpack(bits).view(getattr(ml_dtypes, name))


def is_on_gpu(value: Any) -> bool:
    """Whether it is another library's array, and lies on a GPU."""
    return is_foreign(value) and foreign_in(value) is not None


def foreign_in(value: object) -> ArrayGroup | None:
    """The other libraries' GPU arrays that `value` holds."""
    if type(value) in ATOMS:
        return None
    prepare_for_tensors(value)
    for backend in accelerators():
        if backend.has_foreign_arrays:
            seen: dict[int, object] = {}
            find_arrays(value, (backend.array_type,), seen)
            if group := backend.foreign_among(seen.values()):
                return group
    return None


def prepare_for_tensors(value: object) -> None:
    """Load CuPy if `value` holds PyTorch's GPU tensors, or else wait for their streams."""
    if not tensors_on_gpu or modules.get(ARRAY_LIBRARY) is not None:
        return
    tensors = find_arrays(value, pytorch.tensor_types())
    if devices := {tensor.device for tensor in tensors if tensor.is_cuda}:
        try:
            load_backend("cuda")
        except DeviceError:  # Without CuPy there are no events, so the host has to wait.
            for device in devices:
                modules["torch"].cuda.current_stream(device).synchronize()
