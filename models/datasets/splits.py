"""Training and validation splits.

A split consists of sequences or frame ranges, because adjacent frames are near duplicates.
"""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from models.clouds.class_schemes import ClassScheme
from models.datasets.classes import OFFICIAL_VALIDATION_SEQUENCES
from models.datasets.semantic_kitti import Frame, group_by_sequence
from models.errors import InputError

_MAX_FRAME_NUMBER = 10**9


class Splits(NamedTuple):
    train: list[Frame]
    val: list[Frame]


def select_frames(frames: Sequence[Frame], split: str) -> list[Frame]:
    """Select `none`, `all`, or a list such as `00,03:100-249`, whose ranges are inclusive."""
    if split in ("none", "all"):
        return list(frames) if split == "all" else []
    selected: set[Frame] = set()
    for term in split.replace(" ", "").split(","):
        name, first, last = term, 0, _MAX_FRAME_NUMBER
        if frame_range := re.fullmatch(r"(.+):(\d{1,9})-(\d{0,9})", term):
            name, first, last = frame_range[1], int(frame_range[2]), int(frame_range[3] or last)
        matches = {
            frame
            for frame in frames
            if name
            in (frame.sequence, frame.sequence.lstrip("0") or "0", frame.options.name or None)
            and first <= frame.number <= last
        }
        if not matches:
            raise InputError(
                f"no scan matches {term!r}: specify sequences, or ranges such as 00:100-249. The "
                f"data set has {format_split(frames, frames)}"
            )
        selected |= matches
    return [frame for frame in frames if frame in selected]


def split_frames(
    frames: Sequence[Frame], scheme: ClassScheme, train: str | None = None, val: str | None = None
) -> Splits:
    """Split the labelled frames. A split that is None is derived from the other one."""
    labelled = [frame for frame in frames if frame.label_path]
    if not labelled:
        raise InputError(
            f"no scan has labels: expected those of {frames[0].scan_path} in "
            f"{frames[0].sequence_directory / 'labels' / frames[0].name}.label"
        )
    training = None if train is None else select_frames(labelled, train)
    if val is not None:
        validation = select_frames(labelled, val)
    else:
        training_set = set(training or ())
        default = _make_default_splits(labelled, scheme)
        validation = [frame for frame in default.val if frame not in training_set]
        training = default.train if training is None else training
    validation_set = set(validation)
    if training is None:
        training = [frame for frame in labelled if frame not in validation_set]
    if overlap := [frame for frame in training if frame in validation_set]:
        raise InputError(
            f"train and val overlap in {format_split(overlap, labelled)}: make them disjoint"
        )
    return Splits(training, validation)


def format_split(selected: Sequence[Frame], frames: Sequence[Frame]) -> str:
    """Format the subset `selected` of `frames` in the syntax of `select_frames`."""
    selected_set, terms = set(selected), []
    for sequence_frames in group_by_sequence(frames):
        for is_selected, group in groupby(sequence_frames, selected_set.__contains__):
            if is_selected:
                run = list(group)
                frame_range = f":{run[0].number}-{run[-1].number}"
                terms.append(run[0].sequence + frame_range * (len(run) < len(sequence_frames)))
    return ",".join(dict.fromkeys(terms)) or "none"


def _make_default_splits(frames: Sequence[Frame], scheme: ClassScheme) -> Splits:
    """Hold out the official sequence, else the last sequence, else the last fifth of the frames."""
    names = sorted({frame.sequence for frame in frames})
    official_name = OFFICIAL_VALIDATION_SEQUENCES.get(scheme.name)
    if official_name in names or len(names) > 1:
        validation_name = official_name if official_name in names else names[-1]
        return Splits(
            [frame for frame in frames if frame.sequence != validation_name],
            [frame for frame in frames if frame.sequence == validation_name],
        )
    validation_start = len(frames) - len(frames) // 5
    gap = len(frames) // 20
    return Splits(list(frames[: validation_start - gap]), list(frames[validation_start:]))
