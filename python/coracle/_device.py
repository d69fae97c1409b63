"""The devices that a name stands for."""

import threading

from ._native import Device as Device

_shared: dict[str, Device] = {}
_opening = threading.Lock()
_default: Device | str = "auto"


def device_of(device: Device | str | None) -> Device:
    """The device itself, the one that all users of this name share, or the default one."""
    device = _default if device is None else device
    if isinstance(device, Device):
        return device
    if not isinstance(device, str):
        raise TypeError(f"a device is a coracle.Device or a name, not {device!r}")
    with _opening:
        if device not in _shared:
            # "auto", "gpu" and "gpu:0" may all be one card, whose tensors must mix.
            opened = Device(device)
            _shared[device] = _shared.setdefault(opened.name, opened)
        return _shared[device]


def set_default_device(device: Device | str) -> None:
    """Chooses where a tensor goes if no device is named. At first that is "auto"."""
    global _default
    _default = device_of(device)


def manual_seed(seed: int, device: Device | str | None = None) -> None:
    """Starts a device's random numbers anew. They are not those that PyTorch would draw."""
    device_of(device).manual_seed(seed)
