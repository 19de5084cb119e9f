"""The linear cross-entropy of a sparse x."""

from typing import Any

from ...core.arrays import Array
from ...core.dtypes import DType
from ...core.specs import Spec
from ..loss.rows import LabelledRows
from ..sparse import Compressed, from_coordinates, unpack
from .chunks import ChunkedRun, Gradients
from .products import Panel
from .rows import Chunk


class SparseProducts:
    def __init__(self, w: Array, dtype: DType) -> None:
        self.w = w.astype(dtype, copy=False)

    def logits(self, x: Compressed, out: Array) -> None:
        x.multiply(self.w.T, out)

    def add_w_gradient(self, dz: Array, x: Compressed, panel: Panel, *, first: bool) -> None:
        x.T.multiply(dz, panel.total.T, adds=not first, strong=True)


class SparseRun(ChunkedRun):
    """Its chunks are as tall as memory allows, and the gradient for w is summed in one pass."""

    make_products, gathers = SparseProducts, False

    def __init__(self, wrt: dict[str, Spec], rows: LabelledRows, x: Array, *others: Any) -> None:
        self.wrt, matrix = wrt, unpack(x)
        wide = {name: Spec(spec.shape, rows.call.loss_dtype) for name, spec in wrt.items()}
        super().__init__(wide, rows, matrix, *others)
        if matrix.transposed and self.height < matrix.shape[0]:
            self.x = from_coordinates(matrix.indices, matrix.lines(), matrix.values, matrix.shape)

    def _height(self) -> int:
        return self._room(0)

    def _inputs(self, chunk: Chunk) -> Compressed:
        x, rows = self.x, chunk.positions
        starts = x.starts if x.transposed else x.starts[rows[0] : rows[-1] + 2]
        return x._replace(starts=starts, shape=(len(rows), x.shape[1]))

    def run(self) -> tuple[float, Gradients]:
        loss, found = super().run()
        return loss, {name: g.astype(self.wrt[name].dtype, copy=False) for name, g in found.items()}
