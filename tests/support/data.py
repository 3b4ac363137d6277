"""Small sources that a model can learn."""

import csv
import io

import numpy as np
from PIL import Image

CITIES = ["Zürich", "New\nYork", 'São "P", Paulo', "Köln; Süd"]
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


def customers(count, first=0):
    """Rows whose `plan` follows from `income` and `city`."""
    rows = []
    for number in range(first, first + count):
        random = np.random.default_rng(number)
        income, city = round(random.uniform(500, 4500), 2), CITIES[random.integers(4)]
        rows.append(
            {
                "code": f"{number:05}",
                "monthly income": income,
                "age": int(random.integers(18, 80)) if number % 7 else None,
                "city": city,
                "plan": "Gold" if income + 800 * CITIES.index(city) > 3700 else "basic",
            }
        )
    return rows


def csv_text(rows, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n"} | options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(csv_text(rows))
    return path


def write_day(folder, day, count=150, scale=1):
    """A partition of orders, with a column that rises from day to day and a skewed one."""
    random = np.random.default_rng(day.toordinal())
    amounts, ages = random.lognormal(3, 1, count), random.normal(45, 12, count)
    chances = 1 / (1 + np.exp(-(3 * (np.log(amounts) - 3) + (ages - 45) / 6)))
    rows = [
        {
            "order": f"{day}-{at}",
            "amount": round(amount * scale, 2),
            "age": round(age),
            "city": CITIES[random.integers(4)],
            "orders so far": round((day.toordinal() % 1000 + at / count) * 50.5, 1),
            "weekday": day.isoweekday(),
            "returned": "yes" if random.random() < chance else "no",
        }
        for at, (amount, age, chance) in enumerate(zip(amounts, ages, chances, strict=True))
    ]
    return write_csv(folder / f"dt={day}/part-0.csv", rows)
