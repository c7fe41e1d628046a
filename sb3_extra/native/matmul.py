"""Matrix products, by the method of BLIS: pack a narrow panel of the right matrix, and keep a tile of sums in registers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch as th

from sb3_extra.native.ir import Function, Register, literal, strip_parts
from sb3_extra.native.machine import Processor
from sb3_extra.native.tasks import Node, Stage, Task, shares
from sb3_extra.native.values import Buffer, View

# With fewer multiply-adds than this, a part takes longer to hand to another core than to run.
_WORK_FOR_A_THREAD = 100_000
_VECTORS = 2


def _tile_rows(processor: Processor) -> int:
    """x86 has only 16 vector registers before AVX-512."""
    return 6 if processor.is_x86 and processor.lanes < 16 else 8


class _Product(Function):
    """
    :param rows: The rows of a tile, and ``vectors`` the vectors in each.
    :param is_edge: Whether there is one panel, whose last vector isn't full.
    :param transposed: For a right matrix with dense columns, the :func:`strip_parts` of their length.
    """

    def __init__(
        self, lanes: int, rows: int, vectors: int, is_edge: bool, transposed: Any, in_pairs: bool, has_offsets: bool
    ) -> None:
        super().__init__(lanes)
        self.rows, self.vectors, self.is_edge, self.transposed, self.in_pairs = rows, vectors, is_edge, transposed, in_pairs
        self.left = self.argument("ptr")
        self.left_m, self.left_k = (self.argument("ptr" if has_offsets else "i64") for _ in range(2))
        self.right, self.out, self.bias, self.panel = (self.argument("ptr") for _ in range(4))
        self.m, self.n, self.k, self.right_k, self.right_n, self.out_m = (self.argument() for _ in range(6))
        self.loop(self.n, vectors * lanes, self._columns)

    def _times(self, pointer: Register, index: Register, stride: Register | int) -> Register:
        return self.at(pointer, self.binary("mul", index, stride))

    def _offset(self, index: Register, stride_or_list: Register) -> Register:
        if stride_or_list.kind == "ptr":
            return self.load(self.at(stride_or_list, index, "i64"), "i64", 0)
        return self.binary("mul", index, stride_or_list)

    def _vector_at(self, pointer: Register, vector: int) -> Register:
        return self.at(pointer, literal(vector * self.lanes), "float")

    def _columns(self, column: Register) -> list[Register]:
        masks: list[Register | None] = [None] * self.vectors
        if self.is_edge:
            masks[-1] = self.first_lanes(self.binary("sub", self.n, (self.vectors - 1) * self.lanes))
        if self.transposed:
            self.loop(literal(self.vectors * self.lanes), self.lanes, partial(self._pack_transposed, column))
        else:
            self.loop(self.k, 1, partial(self._pack, self.at(self.right, column, "float"), masks))
        self.loop(self.m, self.rows, partial(self._tile, column, masks))
        return []

    def _pack(self, start: Register, masks: list[Register | None], k: Register) -> list[Register]:
        source, target = self._times(start, k, self.right_k), self._times(self.panel, k, 4 * self.vectors * self.lanes)
        for vector, mask in enumerate(masks):
            self.store(self._vector_at(target, vector), self.load(self._vector_at(source, vector), "float", self.lanes, mask))
        return []

    def _pack_transposed(self, column: Register, within: Register) -> list[Register]:
        lanes, half, last = self.lanes, self.lanes // 2, self.binary("sub", self.n, 1)
        first = self.binary("add", column, within)
        columns = [self.binary("add", first, lane) for lane in range(lanes)]
        sources = [
            self._times(self.right, self.smaller(each, last) if self.is_edge else each, self.right_n) for each in columns
        ]
        zipped = [[start + lane // 2 + lanes * (lane % 2) for lane in range(lanes)] for start in (0, half)]

        def block(mask: Register | None, k: Register) -> list[Register]:
            rows = [self.load(self.at(source, k, "float"), "float", lanes, mask) for source in sources]
            for _ in range(half.bit_length()):
                rows = [self.shuffle(rows[row], rows[row + half], order) for row in range(half) for order in zipped]
            target = self.at(self._times(self.panel, k, 4 * self.vectors * lanes), within, "float")
            for row, vector in enumerate(rows):
                self.store(self._vector_at(target, row * self.vectors), vector)
            return []

        self.strips(self.k, self.transposed, block)
        return []

    def _tile(self, column: Register, masks: list[Register | None], row: Register) -> list[Register]:
        # The last tile moves back to fit, and computes a few rows a second time.
        row = self.smaller(row, self.binary("sub", self.m, self.rows))
        rows = [self.binary("add", row, each) for each in range(self.rows)]
        bias = self.at(self.bias, column, "float")
        first = [self.load(self._vector_at(bias, vector), "float", self.lanes, mask) for vector, mask in enumerate(masks)]
        starts = [self.at(self.left, self._offset(each, self.left_m)) for each in rows]
        sums = iter(self.loop(self.k, 1, partial(self._add_products, starts), *first * self.rows))
        for each in rows:
            target = self.at(self._times(self.out, each, self.out_m), column, "float")
            for vector, mask in enumerate(masks):
                self.store(self._vector_at(target, vector), next(sums), mask)
        return []

    def _add_products(self, starts: Sequence[Register], k: Register, *sums: Register) -> list[Register]:
        panel, offset = self._times(self.panel, k, 4 * self.vectors * self.lanes), self._offset(k, self.left_k)
        rights = [self.load(self._vector_at(panel, vector), "float", self.lanes) for vector in range(self.vectors)]
        totals, results = iter(sums), []
        for start in starts:
            left = self.splat(self.load(self.at(start, offset), "float", 0))
            results += [self._multiply_add(left, right, next(totals)) for right in rights]
        return results

    def _multiply_add(self, left: Register, right: Register, total: Register) -> Register:
        if not self.in_pairs:
            return self.call(total, f"fmuladd.{total.suffix}", left, right, total)
        pairs = (self.do("bfloat", 32, f"bitcast {each} to <32 x bfloat>") for each in (left, right))
        return self.call(total, "x86.avx512bf16.dpbf16ps.512", total, *pairs)


def product_source(processor: Processor, *variant: Any) -> str:
    return str(_Product(processor.lanes, *variant))


class Product(Node):
    """``out = left @ right + bias`` in float32. The rows of ``out`` are dense, and so are the rows or columns of ``right``.

    In int32 matrices, each element is two bfloat16 numbers that are neighbours along the dimension that is summed.

    :param offsets: The offsets in bytes of the rows and of the columns of ``left``, in place of its shape and strides.
    """

    def __init__(
        self, out: View, left: View, right: View, bias: View | None, offsets: tuple[View, View] | None = None
    ) -> None:
        self.out, self.left, self.right, self.offsets = out, left, right, offsets
        self.bias = bias or View.of(th.zeros(out.shape[1], dtype=th.float32))
        self.reads, self.writes = {left.buffer, right.buffer, self.bias.buffer}, {out.buffer}

    def finish(self, needed: set[Buffer], error: View, processor: Processor, n_threads: int) -> list[Stage]:
        """Each sum is computed by one thread and in one order, however many there are."""
        (m, n), k = self.out.shape, self.right.shape[0]
        if self.out.buffer.storage is None and self.out.buffer not in needed:
            self.reads, self.writes = set(), set()
            return []
        count, width = min(m * n * k // _WORK_FOR_A_THREAD or 1, n_threads), _VECTORS * processor.lanes
        if m >= n:
            return [[self._tasks(processor, rows, (0, n)) for rows in shares(m, _tile_rows(processor), count)]]
        return [[self._tasks(processor, (0, m), columns) for columns in shares(n, width, count)]]

    def _tasks(self, processor: Processor, rows: tuple[int, int], columns: tuple[int, int]) -> list[Task]:
        """One for the whole panels of these columns, and one for the rest."""
        lanes, k, (start, n) = processor.lanes, self.right.shape[0], columns
        width, panel = _VECTORS * lanes, View.new((k + lanes, _VECTORS * lanes), th.float32)
        left: list[Any] = [self.left.narrow(0, *rows), *(4 * stride for stride in self.left.strides)]
        if self.offsets is not None:
            left = [self.left, self.offsets[0].narrow(0, *rows), self.offsets[1]]
        transposed = strip_parts(k, lanes) if self.right.strides[1] != 1 else None
        operands, tasks = (transposed, self.left.dtype == th.int32, self.offsets is not None), []
        for part in ((start, n - n % width), (start + n - n % width, n % width)):
            if size := part[1]:
                right, out = self.right.narrow(1, *part), self.out.narrow(0, *rows).narrow(1, *part)
                tile = min(_tile_rows(processor), rows[1]), min(_VECTORS, -(-size // lanes)), size % lanes > 0
                strides = [4 * stride for stride in (*right.strides, out.strides[0])]
                arguments = [*left, right, out, self.bias.narrow(0, *part), panel, rows[1], size, k, *strides]
                tasks.append(Task(product_source, (*tile, *operands), arguments))
        return tasks
