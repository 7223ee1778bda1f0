"""Scanned images from TCSPC modules: PicoQuant `.ptu` and Becker & Hickl `.sdt` files."""

import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from models.errors import InputError
from models.spl.capture.archive import prefix_input_errors, translate_read_errors
from models.spl.capture.blocks import Block
from models.spl.convert.base import Binning, HistogramSource

PTU_BLOCK_BINS = 2**26  # Each block decodes all records, so the blocks are large.
_PTU_RECORD_BYTES = 4


class _RaisingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        raise ValueError(record.getMessage())


@contextmanager
def _translate_parser_errors(path: Path, library: str) -> Iterator[None]:
    """Convert the exceptions and the logged errors of `library` to `InputError`.

    For some corrupt files, both libraries only log an error and return zeros.
    """
    logger, handler = logging.getLogger(library), _RaisingHandler(logging.ERROR)
    errors = AssertionError, AttributeError, IndexError, NameError, struct.error
    logger.addHandler(handler)
    try:
        with prefix_input_errors(path), translate_read_errors("the file", *errors):
            yield
    finally:
        logger.removeHandler(handler)


def _select_channel(requested: int | None, channel_count: int) -> int:
    if requested is None and channel_count == 1:
        return 0
    if requested is None or not 0 <= requested < channel_count:
        raise InputError(
            f"the file has {channel_count} channels: select one with --channel, from 0 to "
            f"{channel_count - 1}"
        )
    return requested


class PtuSource(HistogramSource):
    """A T3 image scan. Its frames are summed into one view."""

    is_open_ended = True

    def __init__(self, path: Path, channel: int | None) -> None:
        from ptufile import PtuFile

        with _translate_parser_errors(path, "ptufile"), PtuFile(path) as file:
            if not (file.is_t3 and file.is_image):
                raise InputError(
                    "the measurement is not a T3 image scan, so its photons have no pixels: "
                    "record in T3 mode with line and frame markers"
                )
            declared_count = int(file.tags.get("TTResult_NumberOfRecords", 0))
            record_count = (path.stat().st_size - file.record_offset) // _PTU_RECORD_BYTES
            if record_count < declared_count:
                raise EOFError(f"it has {record_count:,} of {declared_count:,} records")
            sizes = file.sizes
            if sizes.get("Z", 1) > 1:
                raise InputError(f"the scan has {sizes['Z']} planes: export one plane per file")
            self._channel = _select_channel(channel, sizes["C"])
            super().__init__(path, (1, sizes["Y"], sizes["X"], sizes["H"]))
            self.metadata["bin_width_s"] = file.tcspc_resolution
            if sizes["T"] > 1:
                self.warnings.append(f"summed the {sizes['T']} frames of {path}")

    def iter_blocks(self, binning: Binning) -> Iterator[Block]:
        from ptufile import PtuFile

        _, row_count, column_count, bin_count = self.shape
        block_height = max(1, PTU_BLOCK_BINS // (column_count * max(bin_count, binning.stop)))
        with (
            _translate_parser_errors(self.path, "ptufile"),
            PtuFile(self.path, memmap=True) as file,
        ):
            records = file.read_records()
            for first_row in range(0, row_count, block_height):
                rows = slice(first_row, min(first_row + block_height, row_count))
                counts = file.decode_image(
                    [rows if axis == "Y" else None for axis in file.dims],
                    records=records,
                    dtype=np.uint32,
                    frame=-1,
                    channel=self._channel,
                )
                yield 0, rows, binning.rebin_counts(counts.reshape(-1, column_count, bin_count))


class SdtSource(HistogramSource):
    """One image block of an SDT file. Each block is a channel."""

    def __init__(self, path: Path, channel: int | None) -> None:
        from sdtfile import SdtFile

        with _translate_parser_errors(path, "sdtfile"), SdtFile(path) as file:
            blocks = [block for block in file.blocks if block.ndim == 3]
            if not blocks:
                shapes = [block.shape for block in file.blocks]
                raise InputError(
                    f"no data block is an image of (rows, columns, bins); the shapes are {shapes}"
                )
            block = blocks[_select_channel(channel, len(blocks))]
            self._block_index = file.blocks.index(block)
            super().__init__(path, (1, *block.shape))
            if block.tcspc_resolution:
                self.metadata["bin_width_s"] = block.tcspc_resolution

    def iter_blocks(self, binning: Binning) -> Iterator[Block]:
        from sdtfile import SdtFile

        with _translate_parser_errors(self.path, "sdtfile"), SdtFile(self.path) as file:
            counts = file.blocks[self._block_index].asarray()
        yield 0, slice(0, len(counts)), binning.rebin_counts(counts)
