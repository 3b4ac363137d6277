"""PDB and mmCIF. A row is a protein chain of the first model, with the `places` of its residues."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tpuflow.core.extras import imported
from tpuflow.data.formats import unpacking
from tpuflow.data.formats.contract import (
    MAX_RECORD_BYTES,
    BadFile,
    Batch,
    ByteRange,
    Opened,
    gathered,
)

MIN_RESIDUES = 10  # a shorter chain is a bound peptide, with no fold of its own
MAX_BOND = 4.3  # angstroms between alpha carbons that are neighbours in a chain
MAX_GAP = 200


def batches(opened: Opened) -> Iterator[Batch]:
    gemmi, text = imported("gemmi", "proteins"), unpacking.text_of(opened).read(MAX_RECORD_BYTES)
    if len(text) == MAX_RECORD_BYTES:
        raise BadFile(f"it has over {MAX_RECORD_BYTES >> 20} MiB (save its chains apart)")
    try:
        if re.search(r"^_atom_site\.", text, re.MULTILINE):
            structure = gemmi.make_structure_from_block(gemmi.cif.read_string(text)[0])
        else:  # what follows column 72 differs between programs, and says nothing of places
            structure = gemmi.read_pdb_string(text, max_line_length=72)
        structure.merge_chain_parts()
    except (RuntimeError, ValueError, IndexError) as error:
        raise BadFile(f"it is not PDB or mmCIF ({error!s:.200})") from None
    chains = [_chain(gemmi, chain) for chain in (structure[0] if len(structure) else ())]
    # A crystal often holds several copies of one chain.
    distinct = {c["sequence"]: c for c in reversed(chains) if len(c["sequence"]) >= MIN_RESIDUES}
    if not distinct:
        raise BadFile(f"it has no protein chain of {MIN_RESIDUES} residues or more")
    return gathered(((c, 0) for c in chains if distinct.get(c["sequence"]) is c), 1)


def cuts(opened: Opened, size: int) -> Iterator[ByteRange]:
    return iter(())


def _chain(gemmi: Any, chain: Any) -> dict[str, Any]:
    """Residues that were not seen, by the numbering of those around a break, become X."""
    letters, places = list[str](), list[list[float]]()
    residues = [r for r in chain.first_conformer() if _is_amino_acid(gemmi, r)]
    for before, residue in zip([None, *residues], residues, strict=False):
        if before and _alpha(before).dist(_alpha(residue)) > MAX_BOND:
            missing = min(MAX_GAP, max(1, residue.seqid.num - before.seqid.num - 1))
            letters += "X" * missing
            places += [[np.nan] * 3] * missing
        letters.append(
            gemmi.find_tabulated_residue(residue.name).one_letter_code.upper().strip() or "X"
        )
        beta = residue.find_atom("CB", "*")
        places.append((beta.pos if beta else _alpha(residue)).tolist())
    return {"chain": chain.name, "sequence": "".join(letters), "places": places}


def _is_amino_acid(gemmi: Any, residue: Any) -> bool:
    known = gemmi.find_tabulated_residue(residue.name)
    return bool(known and known.is_amino_acid() and residue.find_atom("CA", "*"))


def _alpha(residue: Any) -> Any:
    return residue.find_atom("CA", "*").pos
