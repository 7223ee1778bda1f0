"""The model, options and outcome counts that all inputs of one `segment` command share."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from models.clouds.options import CloudLimits
from models.errors import EchosweepError
from models.geometry.orientation.result import Orientation
from models.runtime.options import RuntimeOptions
from models.segmentation.options import SegmentOptions
from models.segmentation.results import SegmentationResult
from service.cli.batch.journal import OutputState, Provenance, compute_digest
from service.cli.progress import ProgressBar
from workers.model_registry import ServedModel

if TYPE_CHECKING:
    from models.segmentation.segmenter import Segmenter

MAX_SIMILAR_NOTICES = 3


class Outcome(StrEnum):
    """The outcome for one input. Each value is its label in the summary line."""

    LABELLED = "labelled"
    EMPTY = "empty"
    UP_TO_DATE = "up to date"
    EDITED = "edited and kept"
    CONFLICTING = "conflicting and kept"
    FAILED = "failed"


@dataclass
class LabellingContext:
    model: ServedModel
    options: SegmentOptions
    runtime: RuntimeOptions
    limits: CloudLimits
    overwrite: bool
    outcome_counts: Counter[Outcome] = field(default_factory=Counter)
    _notice_counts: Counter[str] = field(default_factory=Counter)

    @cached_property
    def segmenter(self) -> "Segmenter":
        """The model is loaded lazily, so a run with no pending output never imports torch."""
        from models.segmentation.segmenter import Segmenter

        return Segmenter(self.model.directory, self.runtime)

    @cached_property
    def settings_digest(self) -> str:
        """A digest of every setting that affects the result. Journals store it."""
        votes = self.options.votes or self.model.manifest.votes
        query = replace(self.options, model=self.model.digest, votes=votes).to_query()
        return compute_digest(json.dumps([query, self.runtime.precision], sort_keys=True).encode())

    def get_provenance(self, input_path: Path, data: bytes) -> Provenance:
        return Provenance(str(input_path.resolve()), compute_digest(data), self.settings_digest)

    def segment_file(
        self, data: bytes, filename: str, consensus: Orientation | None = None
    ) -> SegmentationResult:
        from models.segmentation.pipeline import segment_file

        return segment_file(
            data,
            self.options,
            self.segmenter,
            filename=filename,
            model_name=self.model.name,
            limits=self.limits,
            consensus=consensus,
        )

    def is_writable(self, state: OutputState) -> bool:
        """Return whether an output in `state` must be written, given `--overwrite`."""
        if state is OutputState.UP_TO_DATE:
            return False
        return state is OutputState.PENDING or self.overwrite

    def report_skipped(self, bar: ProgressBar, output_path: Path, state: OutputState) -> None:
        """Count an output that is not written, and print the reason unless it is up to date."""
        if state is OutputState.UP_TO_DATE:
            self.outcome_counts[Outcome.UP_TO_DATE] += 1
            return
        outcome = Outcome.EDITED if state is OutputState.EDITED else Outcome.CONFLICTING
        self.outcome_counts[outcome] += 1
        self.print_notice(bar, "kept", output_path, f"the file {state.value}")

    def report_failure(self, bar: ProgressBar, subject: str | Path, error: Exception) -> None:
        self.outcome_counts[Outcome.FAILED] += 1
        bar.print(f"error: {subject}: {error}")

    def print_notice(
        self, bar: ProgressBar, prefix: Literal["kept", "warning"], subject: str | Path, text: str
    ) -> None:
        """Print at most `MAX_SIMILAR_NOTICES` notices that differ only in their numbers."""
        template = re.sub(r"[0-9][0-9,.]*", "", text)
        self._notice_counts[template] += 1
        count = self._notice_counts[template]
        if count <= MAX_SIMILAR_NOTICES:
            suffix = " (similar messages are suppressed)" if count == MAX_SIMILAR_NOTICES else ""
            bar.print(f"{prefix}: {subject}: {text}{suffix}")

    def summarise_outcomes(self) -> str:
        """Return the summary line. Raise it as an error if any input failed or had a conflict."""
        counts = self.outcome_counts
        summary = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items())
        if counts[Outcome.CONFLICTING] or counts[Outcome.EDITED]:
            summary += ": --overwrite replaces the files that were kept"
        if counts[Outcome.CONFLICTING] or counts[Outcome.FAILED]:
            raise EchosweepError(summary)
        return summary
