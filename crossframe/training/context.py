"""Assemble the components of a design's training data."""

from crossframe.settings import FitSettings
from crossframe.splits.folds import SplitResult
from crossframe.table.encoded import EncodedTable
from crossframe.table.roles import Role
from crossframe.table.schema_inference import TableSpec
from crossframe.training.bases import InputBases, TokenBases
from crossframe.training.coder_context import CoderContext
from crossframe.training.level_counts import LevelCounts
from crossframe.training.rows import TrainingRows
from crossframe.training.screening import InputScreen
from crossframe.training.summary import Summary
from crossframe.training.text_detection import TextDetector
from crossframe.utils.arrays import Ints


class FitContext(CoderContext):
    """The context of the pipeline's steps. `summary` covers all rows; `table` holds all of them, or a sample."""

    def __init__(
        self, spec: TableSpec, summary: Summary, table: EncodedTable, split_result: SplitResult, settings: FitSettings
    ) -> None:
        rows = TrainingRows(summary, table, split_result.folds, split_result.choice)
        level_counts = LevelCounts(spec, summary, split_result.folds, settings.rare_count)
        input_bases = InputBases(summary, table.columns, level_counts)
        # Tag bases depend on the screen, so the screen has an index of its own, without them.
        screen = InputScreen(spec, rows, settings, level_counts, input_bases.build_index(input_bases.get_basis))
        text_detector = TextDetector(spec, summary, screen, settings)
        input_index = input_bases.build_index(TokenBases(table.columns, input_bases, text_detector).get_basis)
        super().__init__(spec, settings, rows, screen, text_detector, input_bases, input_index)

    @property
    def roles(self) -> dict[str, Role]:
        """The screen's roles, except that free text and tag lists are inputs, however rarely their values repeat."""
        token_inputs = {*self.text_detector.free_text_inputs, *self.text_detector.tag_separators}
        return {
            name: "input" if role == "id" and name in token_inputs else role for name, role in self.screen.roles.items()
        }

    @property
    def oof_set_index(self) -> Ints:
        return self._rows.oof_set_index

    @property
    def prequential_set_index(self) -> Ints:
        return self._rows.prequential_set_index
