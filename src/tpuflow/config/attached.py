"""Finds the TPU chips of this machine, without opening them."""

import contextlib
from pathlib import Path

from tpuflow.config.chips import CHIPS

PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
_BY_ID = {chip.pci_id: chip for chip in CHIPS.values()}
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
                chips.append(CHIPS["v2"] if tuple(kind) == _V2 else _BY_ID[kind[0]])
    return f"{chips[0].name}-{len(chips) * chips[0].cores}" if chips else ""
