"""Finds the TPU chips of this machine, without opening them."""

import contextlib
from pathlib import Path

from tpuflow.config import hardware

PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
_CHIPS = {
    "0x0027": "v3",
    "0x005e": "v4",
    "0x0063": "v5e",
    "0x0062": "v5p",
    "0x006f": "v6e",
    "0x0076": "tpu7x",
}
_V2 = ("0x0027", "0x004e")  # which only its subsystem tells from v3


def attached_tpu() -> str:
    """Return the accelerator that they make up, or nothing."""
    chips = []
    for device in PCI_DEVICES.glob("*.0"):
        with contextlib.suppress(OSError, KeyError):
            vendor, *kind = (
                (device / name).read_text().strip()
                for name in ("vendor", "device", "subsystem_device")
            )
            if vendor == _GOOGLE:
                chips.append(hardware.CHIPS["v2" if tuple(kind) == _V2 else _CHIPS[kind[0]]])
    return f"{chips[0].name}-{len(chips) * chips[0].cores}" if chips else ""
