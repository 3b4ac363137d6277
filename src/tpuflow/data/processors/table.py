"""Numbers, categories, vectors and images, in a table or in folders of images."""

from collections.abc import Sequence

from tpuflow.core.schema import Preprocessing, Schema
from tpuflow.data import images
from tpuflow.data.processors.tabular import Tabular
from tpuflow.data.sources import image_folder
from tpuflow.data.sources.contract import Contents, Request
from tpuflow.data.sources.labels_table import find_labels
from tpuflow.data.table import choice
from tpuflow.data.table.survey import Survey
from tpuflow.runs.listing import Listed


class Table(Tabular):
    reads_images = learns_dates = True
    usual_files = f"images, or {Tabular.usual_files}"

    def choose(self, request: Request, survey: Survey) -> tuple[Schema, dict[str, str]]:
        return choice.choose(request, survey)

    def of_files(
        self, request: Request, files: Sequence[Listed], wanted: Schema | None
    ) -> Contents:
        pictures = [file for file in files if images.has_suffix(file.path)]
        others = [file for file in files if not images.has_suffix(file.path)]
        if pictures and (labels := find_labels(request, others, pictures)):
            return image_folder.contents(request, pictures, wanted, labels)
        if pictures and (not others or _wants_images(request, wanted, len(pictures) > len(others))):
            return image_folder.contents(request, pictures, wanted, None)
        return super().of_files(request, others, wanted)

    def inherited(self, earlier: Preprocessing) -> Preprocessing | None:
        return earlier


def _wants_images(request: Request, wanted: Schema | None, are_most: bool) -> bool:
    """Where images lie beside tables that do not name them, such as plots of those."""
    if wanted:
        return are_most and any(column.kind == "image" for column in wanted.inputs.values())
    return are_most and not request.data.label
