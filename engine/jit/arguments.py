"""Calling a function whose array work goes to a device, wherever its arguments are."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from anabranch.devices import CPU, Device, device_of, to_device, to_host
from anabranch.devices.device import backend_of
from anabranch.devices.structure import map_leaves
from anabranch.engine.ir.contents import have_same_bytes
from anabranch.engine.jit.host_access import is_marked
from anabranch.engine.jit.mirrors import Mirrors, current, entered
from anabranch.engine.jit.recording import axis_order


def call_on(device: Device, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """A device's arrays reach the function as host arrays, so that any code can take them."""
    backend_of(device)
    mirrors = Mirrors(device)
    arrays = {id(x): x for x in (*args, *kwargs.values()) if device_of(x)}
    token = current.set(mirrors)
    try:
        if not arrays or _overlap(list(arrays.values())):
            return function(*args, **kwargs)
        return _call_with_host_arrays(mirrors, arrays, function, args, kwargs)
    finally:
        current.reset(token)
        mirrors.drop()


def _home_of(array: Any) -> Device:
    return device_of(array) or CPU


def _overlap(arrays: list[Any]) -> bool:
    pairs = ((a, b) for a, b in itertools.combinations(arrays, 2) if device_of(a) is device_of(b))
    return any(_home_of(a).xp.may_share_memory(a, b) for a, b in pairs)


def _call_with_host_arrays(
    mirrors: Mirrors, arrays: dict[int, Any], function: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    home = _home_of(next(iter(arrays.values())))
    with entered(mirrors.device):
        hosts = {
            key: mirrors.host_array_for(array, axis_order(array)) for key, array in arrays.items()
        }
    first = dict(mirrors.by_owner)
    known = {id(hosts[key]): array for key, array in arrays.items()}
    try:
        if not is_marked(function):
            mirrors.drop()
        result = function(
            *(hosts.get(id(x), x) for x in args),
            **{name: hosts.get(id(x), x) for name, x in kwargs.items()},
        )
    finally:
        for key, host in hosts.items():
            array = arrays[key]
            is_itself = device_of(array) is mirrors.device and array.flags.c_contiguous
            if not (is_itself and mirrors.by_owner.get(id(host)) is first.get(id(host))):
                _update(array, host, mirrors)

    def at_home(leaf: Any) -> Any:
        if type(leaf) is np.ndarray and id(leaf) not in known:
            with entered(mirrors.device):
                known[id(leaf)] = to_device(mirrors.device_array_for(leaf), home)
        return known.get(id(leaf), leaf)

    return map_leaves(result, at_home)


def _update(array: Any, host: Any, mirrors: Mirrors) -> None:
    """An argument that has not changed is not written, since other streams may be reading it."""
    mirrors.write_back(host)
    if not have_same_bytes(to_host(array), host):
        device = _home_of(array)
        with entered(device):
            array[...] = to_device(host, device)
