"""Proteins and molecules, from their files to a model's inputs."""

import gzip
import io
import types

import gemmi
import jax
import numpy as np
import pytest
from rdkit import Chem
from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

import tpuflow
from support.data import write_csv
from support.families import family, hairpin, molecules, pdb_text, write_fasta, write_structures
from support.runs import ids_by_split, prepared_run, rows_of, settings_for, whole_run
from tpuflow.checkpoints.pretrained.staging import spec_of
from tpuflow.core.errors import InputError
from tpuflow.data.formats import fasta, structure
from tpuflow.data.formats.contract import BadFile, Opened
from tpuflow.engine.network import on_one_cpu
from tpuflow.preflight.resolution import resolve, resolve_trial

CLEAN = b">sp|P1 first one\nMKLV\nAAGW\n>p2\nCCDE\n"
RECORDS = [
    {"id": "sp|P1", "description": "first one", "sequence": "MKLVAAGW"},
    {"id": "p2", "description": "", "sequence": "CCDE"},
]


def records(kind, content, cut=None):
    batches = kind.batches(Opened(io.BytesIO(content), cut=cut))
    return [batch.errors.get(at, row) for batch in batches for at, row in enumerate(batch.content)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        gzip.compress(CLEAN, mtime=0),
        CLEAN.decode().encode("utf-16"),
        b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b"\r").rstrip(),
        b"; saved by hand\n\n> sp|P1\tfirst one \n1 mk-lv\n\n5 aa.gw*\n>p2\nCC DE",
    ],
)
def test_fasta_as_it_is_saved(content):
    assert records(fasta, content) == RECORDS


def test_a_bad_sequence_spoils_only_itself_and_a_large_file_is_cut_between_sequences():
    found = records(fasta, b">empty\n>odd\nMK?L\n" + CLEAN)
    assert found == ["'empty' has no sequence", "'odd' holds '?', which is no residue", *RECORDS]
    with pytest.raises(BadFile, match="does not start as FASTA"):
        records(fasta, b"MKLV\n")
    cuts = list(fasta.cuts(Opened(io.BytesIO(CLEAN * 50)), 200))
    pieces = [records(fasta, CLEAN * 50, cut) for cut in cuts]
    assert len(cuts) > 5 and [row for piece in pieces for row in piece] == RECORDS * 50
    assert [cut.first for cut in cuts] == list(np.cumsum([1, *map(len, pieces[:-1])]))


def test_pdb_and_mmcif_give_the_same_chains_with_their_breaks():
    letters, places = hairpin(0)
    seen = [*range(4), *range(7, 18)]
    text = pdb_text([letters[n] for n in seen], places[seen], numbers=[n + 1 for n in seen])
    text += pdb_text(letters, places + 30, "B") + pdb_text(letters, places + 60, "C")
    text += pdb_text("AAG", places[:3] + 90, "D")
    cif = gemmi.read_pdb_string(text).make_mmcif_document().as_string()
    for content in (text, cif, text.replace("\n", "\r\n")):
        broken, whole = records(structure, content.encode())
        assert (broken["sequence"], whole["chain"]) == (f"{letters[:4]}XXX{letters[7:]}", "B")
        np.testing.assert_allclose(np.array(broken["places"])[seen], places[seen], atol=1e-3)
    with pytest.raises(BadFile, match="no protein chain"):
        records(structure, b"<html>404</html>")


def test_masking_hides_a_seventh_of_the_residues_anew_at_each_step(tmp_path):
    source, changes = family("bert masked", tmp_path)
    run, dataset = prepared_run(source, tmp_path, *changes)
    task = spec_of(run, dataset.preprocessing).make_task()
    batch, shown = task.encode(rows_of(run, dataset, "train")), []
    tokens, maskable, _ = batch["input.text"].swapaxes(0, 1)

    def copied(batch):
        """What a model gets right that trusts the token which it is shown."""
        shown.append(np.asarray(task.model_inputs(batch)["tokens"]))
        targets = task.targets(batch)
        is_first = np.take_along_axis(shown[-1], np.asarray(targets.places), 1) == targets.tokens
        return types.SimpleNamespace(is_first=is_first, is_learnt=targets.is_learnt)

    salts = np.random.default_rng(0).integers(2**32, size=(2, len(tokens)), dtype="u4")
    tested, first, _ = (copied(batch | salt) for salt in ({}, *({"salt": s} for s in salts)))
    assert tested.is_learnt.sum() / (maskable >= 0).sum() == pytest.approx(1 / 7, abs=0.015)
    assert not (tested.is_first & tested.is_learnt).any() and set(shown[0][shown[0] != tokens]) == {
        3
    }
    assert 0.05 < first.is_first[first.is_learnt].mean() < 0.17
    assert (shown[1] != shown[2]).any(1).all() and (shown[1] == tokens)[maskable < 0].all()


@pytest.mark.full
@pytest.mark.long
def test_a_pair_head_on_a_protein_model_learns_a_fold_and_maps_new_sequences(tmp_path):
    source, changes = family("bert masked", tmp_path)
    base = whole_run(
        settings_for(source, tmp_path, *changes, "checkpoint.every_steps=12"), run_id="base"
    )
    assert len(tpuflow.load_model(base.model).predict(["mkl", "ACDE"])["prediction"][1]) == 32
    changes = (
        "name=maps",
        "model.name=",
        f"model.init_from={tmp_path}/models/colours",
        "task=contacts",
    )
    changes += (
        "data.length=24",
        "train.steps=80",
        "checkpoint.every_steps=80",
        "train.learning_rate=0.02",
    )
    changes += ("model.options={pair_width: 8, pair_depth: 3}", "train.batch_size=4")
    result = whole_run(settings_for(write_structures(tmp_path / "pdb", 60), tmp_path, *changes))
    places = hairpin(0)[1]
    touches = np.linalg.norm(places[:, None] - places, axis=-1) < 8
    assert result.metrics["precision"] == pytest.approx(np.triu(touches, 6).sum() / 18, abs=0.12)
    (tmp_path / "new.fa").write_text(f">a\n{hairpin(99)[0]}\n>b\n{'A' * 23}\n")
    model = tpuflow.load_model(result.model, {"data.id": "id"})
    fits, long = model.predict(tmp_path / "new.fa").to_pylist()
    found = np.array(fits["prediction"])
    is_far = np.abs(np.arange(18)[:, None] - np.arange(18)) >= 6
    assert (np.isfinite(found) == is_far).all() and ((found > 0.5) == touches)[is_far].mean() > 0.9
    assert long["id"] == "b" and "23 residues" in long["error"]
    typed, empty = model.predict(["acgk\nlw*", ""]).to_pylist()
    assert (len(typed["prediction"]), empty["error"]) == (6, "it has no sequence")


def test_no_scaffold_is_in_two_splits_and_bad_smiles_are_named(tmp_path):
    rows = molecules(432) + [{"smiles": s, "label": 0} for s in ("C1CC", "CC O", "", "C" * 30)]
    changes = (*family("gnn", tmp_path)[1], "data.id=")
    run, dataset = prepared_run(write_csv(tmp_path / "b.csv", rows), tmp_path, *changes)
    splits = [
        {MurckoScaffoldSmiles(rows[int(name[6:]) - 1]["smiles"]) for name in names}
        for names in ids_by_split(run, dataset).values()
    ]
    assert len(splits) == 3 and sum(map(len, splits)) == len(set().union(*splits))
    reasons = [why for _, why in dataset.card.rejected]
    assert reasons[:3] == [
        "'C1CC' is not valid SMILES",
        "'CC O' is not valid SMILES",
        "it has no smiles",
    ]
    assert "30 heavy atoms" in reasons[3]


def test_a_molecule_is_the_same_however_it_is_written_and_however_much_room_it_has(tmp_path):
    molecule = Chem.MolFromSmiles("C[C@H](N)C(=O)Nc1ccncc1")
    spellings = [*Chem.MolToRandomSmilesVect(molecule, 4, 1), "C[C@@H](N)C(=O)Nc1ccncc1"]
    for split in ("train", "test"):
        write_csv(
            tmp_path / f"data/{split}.csv",
            [{"SMILES": s, "label": n} for n, s in enumerate(spellings)],
        )
    outputs = []
    for length in (12, 20):
        changes = (
            "model.name=gnn",
            "task=regress",
            f"data.length={length}",
            "data.validation_share=0",
        )
        run, dataset = prepared_run(tmp_path / "data", tmp_path, *changes, run_id=f"r{length}")
        network = on_one_cpu(spec_of(run, dataset.preprocessing))
        inputs = network.task.model_inputs(network.task.encode(rows_of(run, dataset, "test")))
        outputs.append(
            jax.jit(lambda x, n=network: n.bind(n.initial_weights(0))(x["molecules"]))(inputs)[:, 0]
        )
    np.testing.assert_allclose(*outputs, atol=1e-5)
    assert np.ptp(outputs[0][:4]) < 1e-5 < 1e-4 < abs(outputs[0][4] - outputs[0][0])


def test_sequences_alone_cannot_teach_contacts(tmp_path):
    with pytest.raises(InputError, match="learnt from PDB or mmCIF"):
        prepared_run(
            write_fasta(tmp_path / "a.fa", 9), tmp_path, "model.name=bert", "task=contacts"
        )


def test_a_sweep_does_not_compare_a_scaffold_split_with_another(tmp_path):
    source, _ = family("gnn", tmp_path)
    sweep = resolve(
        settings_for(source, tmp_path, "model.name=gnn", "sweep.space.train.seed=[1, 2]"),
        "sweep",
        "all",
    )
    with pytest.raises(InputError, match="with other splits"):
        resolve_trial(sweep, settings_for(source, tmp_path, "model.name=mlp"), "all-1")


@pytest.mark.full
def test_cis_and_trans_are_told_apart_however_they_are_written(tmp_path):
    chains = ["C" * length for length in range(1, 13)]
    bonds = {"trans": "/C=C/", "cis": "/C=C\\"}
    rows = [
        {"smiles": a + bonds[kind] + b, "label": kind}
        for a in chains
        for b in chains
        for kind in bonds
    ]
    changes = ("model.name=gnn", "data.length=26", "train.steps=150", "train.learning_rate=0.01")
    small = ("model.options={width: 8, depth: 1}", "checkpoint.every_steps=150")
    summary = whole_run(
        settings_for(write_csv(tmp_path / "a.csv", rows), tmp_path / "s", *changes, *small)
    )
    assert summary.metrics["accuracy"] == 1
    found = tpuflow.load_model(summary.model).predict(["C/C=C/CC", "C(\\C)=C/CC", "C(/C)=C/CC"])
    assert found["prediction"].to_pylist() == ["trans", "trans", "cis"]
