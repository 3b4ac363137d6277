"""What one chip computes and sends in a training step, counted after SPMD partitioning."""

import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import maxtext_peer
import programs
from compiled import SCRIPT, WORKLOADS
from figures import Bench, Figure

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support import hlo

# With its logits whole, MaxText does not compute them twice, and it takes more memory.
PEERS = {
    "MaxText, vocabulary tiled": {"num_vocab_tiling": 8},
    "MaxText, tiled, one gather": {"num_vocab_tiling": 8, "vocab_tiling_ag_once": True},
    "MaxText, logits whole": {},
}


def measure(bench: Bench) -> Iterator[Figure]:
    """The counts are exact, so there is one round."""
    for name, case in WORKLOADS.items():
        dump = bench.folder / name
        command = [sys.executable, "-P", SCRIPT, case, "--stand-in", f"--dump={dump}"]
        described = json.loads(subprocess.check_output(command))
        ours = _counts(dump)
        for number, (peer, changes) in enumerate(PEERS.items()):
            theirs = _maxtext(bench, described, changes, bench.folder / f"{name}-{number}")
            print(f"  {name}: tpuflow {dict(ours)}; {peer} {dict(theirs)}", file=sys.stderr)
            flops = ([side["flops"] / 1e12] for side in (ours, theirs))
            sent = (
                [sum(side[kind] for kind in hlo.COLLECTIVES) / 2**30] for side in (ours, theirs)
            )
            yield Figure(f"{name}: TFLOP a chip", peer, *flops, "≤ 1", "count")
            yield Figure(f"{name}: GiB of collectives", peer, *sent, "≤ 0.9", "count")


def _maxtext(bench: Bench, ours: dict[str, Any], changes: dict[str, Any], dump: Path) -> Counter:
    devices, (rows, length) = ours["mesh"]["fsdp"], map(int, ours["tokens"].split(" x "))
    settings = maxtext_peer.shaped_like(ours["options"], rows // devices, length) | changes
    settings |= {"compile_topology": ours["accelerator"], "compile_topology_num_slices": 1}
    program = programs.PEERS / "maxtext_partitioned.py", devices, dump
    maxtext_peer.lines(bench.maxtext, program, bench.folder, settings | {"remat_policy": "full"})
    return _counts(dump)


def _counts(dump: Path) -> Counter:
    [text] = dump.glob("*train_step*after_spmd-partitioning*")
    return hlo.count(text.read_text())
