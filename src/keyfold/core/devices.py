"""Which device does the work."""

import torch

from keyfold.core.errors import SettingError, require

Device = str | torch.device | None


def choose_device(device: Device) -> torch.device:
    """Return the device named, or for `None` the GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise SettingError(f"'{device}' is no device: write cpu, cuda or cuda:1") from None
    require(chosen.type in ("cpu", "cuda"), f"keyfold runs on cpu and cuda, not on {chosen.type}")
    if chosen.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    require((chosen.index or 0) < count, f"there is no device {chosen}: this PyTorch sees {count} GPUs")
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def gpu_bytes(device: torch.device) -> int:
    """Return how much memory a GPU has in all."""
    return int(torch.cuda.get_device_properties(device).total_memory)
