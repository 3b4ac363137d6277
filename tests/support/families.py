"""For every built-in model and task: a small source with a rule to learn, and settings."""

import numpy as np

from support.data import customers, write_csv, write_photos
from support.language import sums, write_jsonl

AMINO_ACIDS = {"A": "ALA", "C": "CYS", "G": "GLY", "K": "LYS", "L": "LEU", "W": "TRP"}
RINGS = ["c1ccccc1", "C1CCCCC1", "c1ccncc1", "C1CC1", "c1ccoc1", "C1CCNC1"]


def reviews(count):
    moods = {"glad": "so good", "sad": "so bad"}
    return [
        {"text": f"{n}: {moods[m]}", "label": m}
        for n in range(count)
        for m in [["glad", "sad"][n % 2]]
    ]


def molecules(count):
    """Two rings and a chain, whose oxygens are the label."""
    rows = []
    for number in range(count):
        first, second, link, oxygens = np.unravel_index(number % 432, (6, 6, 4, 3))
        smiles = "C(O)" * oxygens + "C" + RINGS[first] + "C" * link + RINGS[second]
        rows.append({"smiles": smiles, "label": int(oxygens)})
    return rows


def ratings(users=60, items=40):
    """Each user takes to the items of one of four kinds, and rates even ones higher."""
    draw = np.random.default_rng(0)
    return [
        {"userId": user, "movieId": f"Film-{item}", "rating": 2 + 2 * (item % 2 == 0) + user % 2}
        | {"genre": f"g{item % 4}", "minutes": 80 + item}
        for user in range(users)
        for item in range(items)
        if item % 4 == user % 4 and draw.random() < 0.8
    ]


def hairpin(seed, half=9):
    """Two strands side by side, so that residue i touches its mirror image."""
    letters = "".join(np.random.default_rng(seed).choice(list(AMINO_ACIDS), 2 * half))
    places = [(3.8 * min(n, 2 * half - 1 - n), 3.8 * (n >= half), 0.0) for n in range(2 * half)]
    return letters, np.array(places)


def pdb_text(letters, places, chain="A", numbers=None):
    line = "ATOM  {:5}  CA  {} {}{:4}    {:8.3f}{:8.3f}{:8.3f}  1.00  0.00           C\n"
    residues = zip(numbers or range(1, len(letters) + 1), letters, places, strict=True)
    return "".join(line.format(n, AMINO_ACIDS[r], chain, n, *place) for n, r, place in residues)


def write_structures(folder, count):
    folder.mkdir(parents=True)
    for number in range(count):
        (folder / f"{number}.pdb").write_text(pdb_text(*hairpin(number)))
    return folder


def write_fasta(path, count):
    path.write_text("".join(f">p{n} made up\n{hairpin(n)[0]}\n" for n in range(count)))
    return path


def _photos(folder):
    return write_photos(folder / "photos", 90)


_SMALL = "width: 32, depth: 1, heads: 2, hidden: 32"
# A writer of the source, and the settings.
FAMILIES = {
    "mlp": (lambda f: write_csv(f / "a.csv", customers(200)), "data.label=plan"),
    "cnn": (_photos, "model.options={width: 8, hidden: 32}"),
    "resnet": (_photos, "model.options={stem: 16, widths: [16, 16], depths: [1, 1]}"),
    "vit": (_photos, f"model.options={{{_SMALL}}}"),
    "decoder": (
        lambda f: write_jsonl(f / "a.jsonl", sums(200)),
        f"model.options={{{_SMALL}}}",
        "data.length=32",
    ),
    "bert classify": (
        lambda f: write_csv(f / "a.csv", reviews(200)),
        f"model.options={{{_SMALL}, layout: original, dropout: 0.1}}",
        "data.length=16",
    ),
    "bert masked": (
        lambda f: write_fasta(f / "a.fasta", 200),
        f"model.options={{{_SMALL}}}",
        "data.length=40",
    ),
    "bert contacts": (
        lambda f: write_structures(f / "pdb", 60),
        f"model.options={{{_SMALL}, pair_width: 8, pair_depth: 1}}",
        "data.length=24",
    ),
    "t5": (
        lambda f: write_jsonl(f / "a.jsonl", sums(200)),
        f"model.options={{{_SMALL}, dropout: 0.1}}",
        "data.length=32",
    ),
    "dlrm": (lambda f: write_csv(f / "a.csv", ratings()), "model.options={width: 8, hidden: 16}"),
    "gnn": (
        lambda f: write_csv(f / "a.csv", molecules(432)),
        "task=regress",
        "model.options={width: 32, depth: 1}",
        "data.length=24",
    ),
}


def family(name, folder):
    """Return the source, and the changes to the settings."""
    (write, *changes), (model, _, task) = FAMILIES[name], name.partition(" ")
    return write(folder), (f"model.name={model}", f"task={task}", *changes)
