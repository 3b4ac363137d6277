"""Sources whose labels a coin has drawn, so that only a leak can beat chance."""

import numpy as np
from PIL import Image

from support.data import write_csv


def coin_rows(count, seed=0, copies=1, members=1):
    """Each of `count` subjects has one label, and `members` rows that resemble each other."""
    random, rows = np.random.default_rng(seed), []
    for subject in range(count):
        centre, label = random.normal(size=6), random.choice(["heads", "tails"])
        for _ in range(members):
            values = (centre + 0.05 * random.normal(size=6)).round(4).tolist()
            row = {f"x{n}": value for n, value in enumerate(values)} | {"label": str(label)}
            rows += [row | {"patient": f"p{subject}"} if members > 1 else row] * copies
    return [rows[at] for at in random.permutation(len(rows))]


def write_scans(folder, rows):
    """An image for each row, of its numbers, and a table of the rest."""
    folder.mkdir(parents=True, exist_ok=True)
    table = []
    for number, row in enumerate(rows):
        values = np.array([row[f"x{n}"] for n in range(6)]).reshape(2, 1, 3)
        pixels = (128 + 50 * values).clip(0, 255).astype(np.uint8).repeat(2, 0).repeat(4, 1)
        Image.fromarray(pixels).save(folder / f"{number}.png")
        table.append({"image": f"{number}.png"} | {k: v for k, v in row.items() if k[0] != "x"})
    write_csv(folder / "labels.csv", table)
    return folder


def as_chats(rows):
    """The question holds a row's first two numbers, and the answer is its label's first letter."""
    return [
        {k: v for k, v in row.items() if k[0] != "x" and k != "label"}
        | {
            "messages": [
                {"role": "user", "content": f"{row['x0']:+.2f}{row['x1']:+.2f}"},
                {"role": "assistant", "content": row["label"][0]},
            ]
        }
        for row in rows
    ]
