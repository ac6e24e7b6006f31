"""Which device does the work."""

import torch

from keyfold.support.errors import SettingError, did_you_mean, require

Device = str | torch.device | None

_KINDS = ("cpu", "cuda", "mps", "xpu")


def choose_device(device: Device) -> torch.device:
    """Return the device named, or for `None` the CUDA GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError:
        near = did_you_mean(device, _KINDS)
        raise SettingError(f"'{device}' is no device{near}: write cpu, cuda, cuda:1, mps or xpu") from None
    require(chosen.type in _KINDS, f"keyfold runs on {', '.join(_KINDS)}, not on {chosen.type}")
    if chosen.type == "cpu":
        return torch.device("cpu")
    backend = torch.get_device_module(chosen)
    count = backend.device_count()
    require((chosen.index or 0) < count, f"there is no device {chosen}: this PyTorch sees {count} GPUs")
    if chosen.index is not None:
        return chosen
    return torch.device(chosen.type, 0 if chosen.type == "mps" else backend.current_device())


def gpu_bytes(device: torch.device) -> int:
    """Return how much memory a GPU has in all. Apple's GPU shares the host's, and may use only a part of it."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return int(torch.get_device_module(device).get_device_properties(device).total_memory)
