"""A molecule in each row of a table, as SMILES. Those with one scaffold fall in one split."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tpuflow.core.columns import from_numpy
from tpuflow.core.extras import imported
from tpuflow.core.molecules import ATOM_FIELDS, BOND_KINDS, FIELDS, MAX_BONDS, PLAIN_BONDS
from tpuflow.core.schema import MOLECULE, Column, Preprocessing, Schema
from tpuflow.data import hashing
from tpuflow.data.formats.contract import BadRow
from tpuflow.data.processors.tabular import Tabular
from tpuflow.data.sources.contract import Request
from tpuflow.data.table import choice
from tpuflow.data.table.cells import Cells
from tpuflow.data.table.encoding import ColumnEncoder, Encoded
from tpuflow.data.table.survey import Survey

USUAL_NAMES = ("smiles", "canonical_smiles", "isomeric_smiles", "smi", "mol", "molecule")
MAX_SMILES = 10_000  # characters
_LARGEST = np.array(list(ATOM_FIELDS.values())) - 1


class Molecules(Tabular):
    settings, length, key_kind = ("text", "length"), 64, "family"

    def choose(self, request: Request, survey: Survey) -> tuple[Schema, dict[str, str]]:
        imported("rdkit.Chem", "molecules")
        request.refuse_unused("gnn reads one column of SMILES, which data.text names", "input")
        name = choice.text_column(request, survey, USUAL_NAMES, "the SMILES")
        shape = request.data.length or self.length, FIELDS
        label = choice.label_of(request, survey)
        return Schema(
            inputs={
                MOLECULE: Column(
                    kind="molecule", shape=shape, names=(name,), vocabulary=len(BOND_KINDS)
                )
            },
            label=label,
        ), choice.others(request, survey, (name, label), "beside a molecule")

    def column_encoder(self, request: Request, column: Column) -> ColumnEncoder:
        chem, base = imported("rdkit.Chem", "molecules"), imported("rdkit.rdBase", "molecules")

        def encode(sources: Sequence[Cells]) -> Encoded:
            texts, errors, families = sources[0].text.to_pylist(), {}, list[str | None]()
            rows, canonical = np.zeros((len(texts), *column.shape), np.int32), [""] * len(texts)
            with base.BlockLogs():
                for at, text in enumerate(texts):
                    try:
                        molecule = _parsed(chem, text, column)
                        _fill(rows[at], molecule, BOND_KINDS[: column.vocabulary or PLAIN_BONDS])
                        families.append(None if request.predicting else _family(chem, molecule))
                        canonical[at] = "" if request.predicting else chem.MolToSmiles(molecule)
                    except BadRow as error:
                        errors[at] = str(error)
                        families.append(None)
            hashes = (
                hashing.of_values(pa.array(strings, "string")) for strings in (families, canonical)
            )
            return Encoded(from_numpy(rows, column), errors, next(hashes), next(hashes))

        return encode

    def inherited(self, earlier: Preprocessing) -> Preprocessing | None:
        """Rows may have any length, but a model of 0.1.0 knows no stereo bonds."""
        return None if earlier.row.inputs[MOLECULE].vocabulary else earlier


def _parsed(chem: Any, text: str | None, column: Column) -> Any:
    if not text:
        raise BadRow(f"it has no {column.names[0]}")
    # RDKit would take what follows a space as a name, and so read half of a broken SMILES.
    is_plain = (
        len(text) <= MAX_SMILES and text.isascii() and len(text.partition(" |")[0].split()) == 1
    )
    if not (molecule := is_plain and chem.MolFromSmiles(text)) or not molecule.GetNumAtoms():
        raise BadRow(f"{text!r:.60} is not valid SMILES")
    if (atoms := molecule.GetNumAtoms()) > column.shape[0]:
        raise BadRow(
            f"it has {atoms} heavy atoms, so train with a data.length above {column.shape[0]}"
        )
    return molecule


def _fill(lines: np.ndarray, molecule: Any, kinds: Sequence[str]) -> None:
    for line, atom in zip(lines, molecule.GetAtoms(), strict=False):
        if (degree := atom.GetDegree()) > MAX_BONDS:
            raise BadRow(f"one of its atoms has over {MAX_BONDS} bonds")
        hand = atom.GetProp("_CIPCode") if atom.HasProp("_CIPCode") else ""
        fields = [atom.GetAtomicNum() + 1, degree, atom.GetFormalCharge() + 3, atom.GetTotalNumHs()]
        fields += [int(atom.GetHybridization()), {"R": 1, "S": 2}.get(hand, 0)]
        fields += [atom.GetIsAromatic(), atom.IsInRing()]
        line[: len(fields)] = np.clip(fields, 0, _LARGEST)
        for place, bond in enumerate(atom.GetBonds(), len(fields)):
            stereo, kind = str(bond.GetStereo()), str(bond.GetBondType())
            kind = stereo if stereo in kinds else kind
            line[place] = bond.GetOtherAtomIdx(atom.GetIdx())
            line[place + MAX_BONDS] = 1 + (kinds.index(kind) if kind in kinds else 0)


def _family(chem: Any, molecule: Any) -> str:
    """Its Bemis-Murcko scaffold. One without rings has none, and stands for itself."""
    scaffolds = imported("rdkit.Chem.Scaffolds.MurckoScaffold", "molecules")
    scaffold = scaffolds.MurckoScaffoldSmiles(mol=molecule)
    return scaffold or chem.MolToSmiles(molecule, isomericSmiles=False)
