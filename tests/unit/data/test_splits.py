"""A row's split follows from the row alone, in every release."""

import unicodedata

from support.data import COLOURS, customers, write_csv, write_photos
from support.language import DECODER, pieces_of
from support.runs import ids_by_split, prepared_run


def test_an_id_falls_in_one_split_as_a_tables_row_and_as_a_text(tmp_path):
    rows = [row | {"text": f"row {n}"} for n, row in enumerate(customers(200))]
    source = write_csv(tmp_path / "a.csv", rows)
    table = prepared_run(source, tmp_path / "a", "data.id=code", "data.label=plan")
    texts = prepared_run(source, tmp_path / "b", "data.id=code", *DECODER)
    assert set(ids_by_split(*table)["test"]) == set(pieces_of(*texts, "test"))


def test_the_spelling_of_an_accent_moves_no_photo(tmp_path):
    def tested(form):
        colours = {unicodedata.normalize(form, f"é{name}"): rgb for name, rgb in COLOURS.items()}
        prepared = prepared_run(write_photos(tmp_path / form, 90, colours), tmp_path / f"{form}-s")
        return {name.rpartition("/")[2] for name in ids_by_split(*prepared)["test"]}

    assert tested("NFC") == tested("NFD")
