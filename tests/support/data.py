"""Small sources that a model can learn."""

import numpy as np
from PIL import Image

COLOURS = {"red": (170, 90, 90), "green": (90, 170, 90), "blue": (90, 90, 170)}


def write_photos(folder, count, colours=COLOURS, side=8, seed=0):
    """Noisy squares of colour, in a folder for each."""
    random = np.random.default_rng(seed)
    for index in range(count):
        name = list(colours)[index % len(colours)]
        pixels = random.normal(colours[name], 60, (side, side, 3)).clip(0, 255).astype(np.uint8)
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name / f"{index}.png")
    return folder
