"""The register-blocked matrix multiplication that the forward and backward kernels share.

Operands are arrays of 32-bit words. A word is one float32, or two bf16 or four int8 values that
are consecutive along the reduction axis. An int8 operand has one more word at the end of that
axis, which is the float32 scale of its values.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from models.runtime.cpu_features import (
    AMX,
    BF16,
    BLOCK_ROWS,
    BLOCK_VECTORS,
    FP32,
    HAS_BF16,
    HAS_INT8,
    INT8,
    SHORT_BLOCK_ROWS,
)
from models.runtime.jit import compile_subroutine
from models.runtime.simd import (
    FLOAT32_VECTOR,
    INT32_VECTOR,
    LANES,
    BFloatType,
    call_intrinsic,
    emit_broadcast,
    emit_prefetch,
)
from models.sparse.backends.cpu.int8 import emit_int8_dot_product

_INT64 = ir.IntType(64)
_BF16_PAIR_VECTOR = ir.VectorType(BFloatType(), 2 * LANES)
_VECTOR_BYTES = 4 * LANES


class _Block(NamedTuple):
    """The LLVM values of one microkernel call. `accumulate_product` describes the operands."""

    start: Any
    row_count: Any
    depth: Any
    row_bytes: Any  # of `out`
    a: Any
    a_row_stride: Any
    b: Any
    panel_depth: Any
    out: Any
    a_rows: Any
    out_rows: Any
    group_counts: list[Any]  # the numbers of column groups of one, two and three vectors
    prefetch_distances: list[Any]


@compile_subroutine
def accumulate_product(
    mode: int,
    row_count: int,
    depth: int,
    width: int,
    a: int,
    a_rows: int | None,
    a_row_stride: int,
    b: int,
    panel_depth: int,
    out: int,
    out_rows: int | None,
    prefetch_distances: tuple[int, int, int],
) -> None:
    """Compute out[out_rows[i]] += Σ_j a[a_rows[i], j] · b[j], for i < row_count and j < depth.

    Arrays are passed as addresses, and strides are in bytes. The rows of `out` have `width` words,
    a multiple of 16. `b` is stored in panels of 16 columns, as (width / 16, panel_depth, 16), so
    that it is read sequentially. The row lists are int32, and `out_rows` has no duplicates.
    Row lists of None mean 0, 1, 2, …. Then `a` is transposed and stored in panels like `b`, and
    `row_count` must be a multiple of 16.

    With row lists, three rows are prefetched for each row of the product. `prefetch_distances`
    gives their distances in bytes: one from the row of `a`, and two from the row of `out`.
    """
    vector_count = width // LANES
    singles, doubles, triples = vector_count, 0, 0
    if BLOCK_VECTORS == 3 and vector_count > 1:
        doubles = -vector_count % 3  # Four vectors are faster as 2 + 2 than as 3 + 1.
        singles, triples = 0, (vector_count - 2 * doubles) // 3
    start = 0
    while start < row_count:
        remaining = row_count - start
        # Seven or eight rows need no more padding as two short blocks than as a full and a short.
        is_full = remaining > 2 * SHORT_BLOCK_ROWS or SHORT_BLOCK_ROWS < remaining <= BLOCK_ROWS
        block_rows = BLOCK_ROWS if is_full and mode != INT8 else SHORT_BLOCK_ROWS
        _accumulate_block(
            (BF16 if mode == AMX else mode, block_rows),
            (start, row_count, depth, 4 * width, a, a_row_stride, b, panel_depth, out),
            (a_rows, out_rows),
            (singles, doubles, triples),
            prefetch_distances,
        )
        start += block_rows


@intrinsic
def _accumulate_block(
    typing_context: Any, variant: Any, operands: Any, row_lists: Any, groups: Any, distances: Any
) -> Any:
    """Dispatch to the microkernel for `variant`, which is the mode and the number of rows."""
    has_row_lists = row_lists[0] != types.none
    modes = [FP32] + [BF16] * HAS_BF16
    variants = [(mode, rows) for mode in modes for rows in sorted({BLOCK_ROWS, SHORT_BLOCK_ROWS})]
    variants += [(INT8, SHORT_BLOCK_ROWS)] * (HAS_INT8 and has_row_lists)

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        selected, scalars, lists, *rest = (cgutils.unpack_tuple(builder, x) for x in arguments)
        block = _Block(*scalars, *(lists if has_row_lists else [None, None]), *rest)
        for mode, block_rows in variants:
            is_selected = builder.and_(
                builder.icmp_unsigned("==", selected[0], _INT64(mode)),
                builder.icmp_unsigned("==", selected[1], _INT64(block_rows)),
            )
            with builder.if_then(is_selected):
                _emit_block(builder, mode, block_rows, block)

    return types.void(variant, operands, row_lists, groups, distances), emit_ir


def _emit_block(builder: Any, mode: int, block_rows: int, block: _Block) -> None:
    """Emit the product for `block_rows` rows and all columns."""

    def emit_row_address(base: Any, rows: Any, stride: Any, row: int) -> Any:
        index = builder.add(block.start, _INT64(row))
        if rows is not None:
            if row > (SHORT_BLOCK_ROWS if block_rows > SHORT_BLOCK_ROWS else 0):
                # A partial block is padded with its first row, which stores the same sums again.
                is_in_range = builder.icmp_signed("<", index, block.row_count)
                index = builder.select(is_in_range, index, block.start)
            offset = builder.mul(index, _INT64(4))
            entry = builder.load(_emit_pointer(builder, ir.IntType(32), rows, offset))
            index = builder.zext(entry, _INT64)
        return builder.add(base, builder.mul(index, stride))

    def emit_panel_address(row: int) -> Any:
        index = builder.add(block.start, _INT64(row))
        lane = builder.urem(index, _INT64(LANES))
        word = builder.add(builder.mul(builder.sub(index, lane), block.panel_depth), lane)
        return builder.add(block.a, builder.mul(word, _INT64(4)))

    def emit_prefetches(addresses: list[Any], row_bytes: Any, distances: list[Any]) -> None:
        with cgutils.for_range_slice(builder, _INT64(0), row_bytes, _INT64(64)) as (offset, _):
            for distance in distances:
                for address in addresses:
                    target = builder.add(distance, offset)
                    emit_prefetch(builder, _emit_pointer(builder, ir.IntType(8), address, target))

    rows = range(block_rows)
    out_addresses = [emit_row_address(block.out, block.out_rows, block.row_bytes, i) for i in rows]
    if block.a_rows is None:
        a_addresses = [emit_panel_address(i) for i in rows]
    else:
        a_addresses = [emit_row_address(block.a, block.a_rows, block.a_row_stride, i) for i in rows]
        emit_prefetches(a_addresses, block.a_row_stride, block.prefetch_distances[:1])
        emit_prefetches(out_addresses, block.row_bytes, block.prefetch_distances[1:])
    start_bytes = _INT64(0)
    for vector_count in range(BLOCK_VECTORS, 0, -1):
        step = _INT64(vector_count * _VECTOR_BYTES)
        end_bytes = builder.add(
            start_bytes, builder.mul(block.group_counts[vector_count - 1], step)
        )
        with cgutils.for_range_slice(builder, start_bytes, end_bytes, step) as (first, _):
            columns = [builder.add(first, _INT64(i * _VECTOR_BYTES)) for i in range(vector_count)]
            _emit_microkernel(builder, mode, block, a_addresses, out_addresses, columns)
        start_bytes = end_bytes


def _emit_microkernel(
    builder: Any,
    mode: int,
    block: _Block,
    a_addresses: list[Any],
    out_addresses: list[Any],
    columns: list[Any],
) -> None:
    """Emit the product for the vectors at the byte offsets `columns`, accumulated in registers."""

    def load_operands(index: Any) -> tuple[list[Any], list[Any]]:
        """Return b[index] for each column, and a pointer to a[index] for each row."""
        b_offset = builder.mul(index, _INT64(_VECTOR_BYTES))
        pointers = [_emit_pointer(builder, FLOAT32_VECTOR, panel, b_offset) for panel in panels]
        offset = b_offset if block.a_rows is None else builder.mul(index, _INT64(4))
        words = [_emit_pointer(builder, ir.FloatType(), address, offset) for address in a_addresses]
        return [builder.load(pointer, align=4) for pointer in pointers], words

    def allocate_accumulator(pointer: Any) -> Any:
        value = INT32_VECTOR(None) if mode == INT8 else builder.load(pointer, align=4)
        return cgutils.alloca_once_value(builder, value)

    panels = [builder.add(block.b, builder.mul(column, block.panel_depth)) for column in columns]
    out_pointers = [
        [_emit_pointer(builder, FLOAT32_VECTOR, address, column) for column in columns]
        for address in out_addresses
    ]
    accumulators = [list(map(allocate_accumulator, row)) for row in out_pointers]
    with cgutils.for_range(builder, block.depth) as loop:
        weights, words = load_operands(loop.index)
        for word, row in zip(words, accumulators, strict=True):
            x = emit_broadcast(builder, builder.load(word))
            for weight, accumulator in zip(weights, row, strict=True):
                total = _emit_multiply_add(builder, mode, x, weight, builder.load(accumulator))
                builder.store(total, accumulator)
    totals = [[builder.load(accumulator) for accumulator in row] for row in accumulators]
    if mode == INT8:
        column_scales, words = load_operands(block.depth)
        for word, row, pointers in zip(words, totals, out_pointers, strict=True):
            row_scale = emit_broadcast(builder, builder.load(word))
            for i, (column_scale, pointer) in enumerate(zip(column_scales, pointers, strict=True)):
                product = builder.fmul(builder.sitofp(row[i], FLOAT32_VECTOR), column_scale)
                previous = builder.load(pointer, align=4)
                row[i] = _emit_multiply_add(builder, FP32, product, row_scale, previous)
    for row, pointers in zip(totals, out_pointers, strict=True):
        for total, pointer in zip(row, pointers, strict=True):
            builder.store(total, pointer, align=4)


def _emit_pointer(builder: Any, pointee_type: Any, address: Any, offset: Any) -> Any:
    pointer = builder.gep(builder.inttoptr(address, ir.IntType(8).as_pointer()), [offset])
    return builder.bitcast(pointer, pointee_type.as_pointer())


def _emit_multiply_add(builder: Any, mode: int, x: Any, weight: Any, total: Any) -> Any:
    if mode == FP32:
        return call_intrinsic(builder, "llvm.fmuladd.v16f32", FLOAT32_VECTOR, [x, weight, total])
    if mode == INT8:
        return emit_int8_dot_product(builder, x, weight, total)
    pairs = [builder.bitcast(value, _BF16_PAIR_VECTOR) for value in (weight, x)]
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    return call_intrinsic(builder, name, FLOAT32_VECTOR, [total, *pairs])
