# What type checkers see. The functions themselves cannot name `Expr`, which lies above them.
# Each has an overload per main argument that may be lazy, then one for arrays. With a flag these
# come twice, and a last one takes what is known only at run time.
# mypy: disable-error-code="overload-overlap"

from collections.abc import Sequence
from typing import (
    Any,
    Literal,
    Protocol,
    SupportsFloat,
    SupportsIndex,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from numpy.typing import ArrayLike

from . import special as special
from .core.arrays import Array
from .graph import *  # noqa: F403
from .graph import Expr as Expr
from .ops.windows.geometry import Pair
from .runtime.settings import get_num_threads as get_num_threads
from .runtime.settings import set_num_threads as set_num_threads
from .runtime.settings import show_config as show_config
from .shape import Axis
from .shape import ShapeError as ShapeError

__version__: str

class _Dask(Protocol):
    def __dask_graph__(self) -> Any: ...

class _Sparse(Protocol):
    def tocsr(self) -> Any: ...

_Features = ArrayLike | _Sparse
_Lazy = TypeVar("_Lazy", bound=Expr | _Dask)

class _Logits(TypedDict, total=False):
    scale: SupportsFloat
    bias: ArrayLike | None
    where: ArrayLike | None

class _Softmax(_Logits, total=False):
    out: Array | None

class _Sum(_Softmax, total=False):
    b: ArrayLike | None
    keepdims: bool

class _Loss(_Logits, total=False):
    reduction: str
    sample_weight: ArrayLike | None
    class_weight: ArrayLike | None
    label_smoothing: float
    ignore_index: int | None
    softcap: float | None
    z_loss: float

class _LossGrad(_Loss, total=False):
    upstream: ArrayLike | None

class _AxisLoss(_Loss, total=False):
    axis: int

class _AxisLossGrad(_AxisLoss, _LossGrad, total=False):
    out: Array | None

class _Binary(_Logits, total=False):
    reduction: str
    sample_weight: ArrayLike | None
    pos_weight: ArrayLike | None
    label_smoothing: float

class _Divergence(TypedDict, total=False):
    axis: int
    reduction: str
    sample_weight: ArrayLike | None
    scale: SupportsFloat
    where: ArrayLike | None

class _Grad(TypedDict, total=False):
    upstream: ArrayLike | None
    out: Array | None

class _BinaryGrad(_Binary, _Grad): ...
class _DivergenceGrad(_Divergence, _Grad): ...

class _Average(TypedDict, total=False):
    ceil_mode: bool
    count_include_pad: bool

# fmt: off
@overload
def softmax(x: _Lazy, axis: Axis = ..., **options: Unpack[_Softmax]) -> _Lazy: ...
@overload
def softmax(x: ArrayLike, axis: Axis = ..., **options: Unpack[_Softmax]) -> Array: ...

@overload
def log_softmax(x: _Lazy, axis: Axis = ..., **options: Unpack[_Softmax]) -> _Lazy: ...
@overload
def log_softmax(x: ArrayLike, axis: Axis = ..., **options: Unpack[_Softmax]) -> Array: ...

@overload
def logmatmulexp(a: _Lazy, b: ArrayLike) -> _Lazy: ...
@overload
def logmatmulexp(a: ArrayLike, b: _Lazy) -> _Lazy: ...
@overload
def logmatmulexp(a: ArrayLike, b: ArrayLike) -> Array: ...

@overload
def chain_logsumexp(emissions: _Lazy, transitions: ArrayLike, initial: ArrayLike | None = ...,
    *, lengths: ArrayLike | None = ...) -> _Lazy: ...
@overload
def chain_logsumexp(emissions: ArrayLike, transitions: _Lazy, initial: ArrayLike | None = ...,
    *, lengths: ArrayLike | None = ...) -> _Lazy: ...
@overload
def chain_logsumexp(emissions: ArrayLike, transitions: ArrayLike, initial: ArrayLike | None = ...,
    *, lengths: ArrayLike | None = ...) -> Array: ...

@overload
def chain_marginals(emissions: _Lazy, transitions: ArrayLike, initial: ArrayLike | None = ...,
    *, lengths: ArrayLike | None = ...) -> tuple[_Lazy, _Lazy, _Lazy]: ...
@overload
def chain_marginals(emissions: ArrayLike, transitions: _Lazy, initial: ArrayLike | None = ...,
    *, lengths: ArrayLike | None = ...) -> tuple[_Lazy, _Lazy, _Lazy]: ...
@overload
def chain_marginals(emissions: ArrayLike, transitions: ArrayLike, initial: ArrayLike | None = ...,
    *, lengths: ArrayLike | None = ...) -> tuple[Array, Array, Array]: ...

@overload
def chain_argmax(emissions: _Lazy, transitions: ArrayLike, initial: ArrayLike | None = ...,
    *, lengths: ArrayLike | None = ...) -> tuple[_Lazy, _Lazy]: ...
@overload
def chain_argmax(emissions: ArrayLike, transitions: _Lazy, initial: ArrayLike | None = ...,
    *, lengths: ArrayLike | None = ...) -> tuple[_Lazy, _Lazy]: ...
@overload
def chain_argmax(emissions: ArrayLike, transitions: ArrayLike, initial: ArrayLike | None = ...,
    *, lengths: ArrayLike | None = ...) -> tuple[Array, Array]: ...

@overload
def logcumsumexp(x: _Lazy, axis: SupportsIndex = ..., *, reverse: bool = ...) -> _Lazy: ...
@overload
def logcumsumexp(x: ArrayLike, axis: SupportsIndex = ..., *, reverse: bool = ...) -> Array: ...

@overload
def segment_logsumexp(x: _Lazy, segment_ids: ArrayLike,
    num_segments: SupportsIndex | None = ...,
    **options: Unpack[_Logits]) -> _Lazy: ...
@overload
def segment_logsumexp(x: ArrayLike, segment_ids: _Lazy,
    num_segments: SupportsIndex | None = ...,
    **options: Unpack[_Logits]) -> _Lazy: ...
@overload
def segment_logsumexp(x: ArrayLike, segment_ids: ArrayLike,
    num_segments: SupportsIndex | None = ...,
    **options: Unpack[_Logits]) -> Array: ...

@overload
def segment_softmax(x: _Lazy, segment_ids: ArrayLike,
    **options: Unpack[_Softmax]) -> _Lazy: ...
@overload
def segment_softmax(x: ArrayLike, segment_ids: _Lazy,
    **options: Unpack[_Softmax]) -> _Lazy: ...
@overload
def segment_softmax(x: ArrayLike, segment_ids: ArrayLike,
    **options: Unpack[_Softmax]) -> Array: ...

@overload
def segment_log_softmax(x: _Lazy, segment_ids: ArrayLike,
    **options: Unpack[_Softmax]) -> _Lazy: ...
@overload
def segment_log_softmax(x: ArrayLike, segment_ids: _Lazy,
    **options: Unpack[_Softmax]) -> _Lazy: ...
@overload
def segment_log_softmax(x: ArrayLike, segment_ids: ArrayLike,
    **options: Unpack[_Softmax]) -> Array: ...

@overload
def softmax_grad(y: _Lazy, dy: ArrayLike, axis: Axis = ..., *,
    out: Array | None = ...) -> _Lazy: ...
@overload
def softmax_grad(y: ArrayLike, dy: _Lazy, axis: Axis = ..., *,
    out: Array | None = ...) -> _Lazy: ...
@overload
def softmax_grad(y: ArrayLike, dy: ArrayLike, axis: Axis = ..., *,
    out: Array | None = ...) -> Array: ...

@overload
def log_softmax_grad(y: _Lazy, dy: ArrayLike, axis: Axis = ..., *,
    out: Array | None = ...) -> _Lazy: ...
@overload
def log_softmax_grad(y: ArrayLike, dy: _Lazy, axis: Axis = ..., *,
    out: Array | None = ...) -> _Lazy: ...
@overload
def log_softmax_grad(y: ArrayLike, dy: ArrayLike, axis: Axis = ..., *,
    out: Array | None = ...) -> Array: ...

@overload
def logsumexp(x: _Lazy, axis: Axis = ..., *, return_sign: Literal[False] = ...,
    **options: Unpack[_Sum]) -> _Lazy: ...
@overload
def logsumexp(x: ArrayLike, axis: Axis = ..., *, return_sign: Literal[False] = ...,
    **options: Unpack[_Sum]) -> Array: ...
@overload
def logsumexp(x: _Lazy, axis: Axis = ..., *, return_sign: Literal[True],
    **options: Unpack[_Sum]) -> tuple[_Lazy, _Lazy]: ...
@overload
def logsumexp(x: ArrayLike, axis: Axis = ..., *, return_sign: Literal[True],
    **options: Unpack[_Sum]) -> tuple[Array, Array]: ...
@overload
def logsumexp(x: ArrayLike, axis: Axis = ..., *, return_sign: bool = ...,
    **options: Unpack[_Sum]) -> Any: ...

@overload
def entropy(logits: _Lazy, axis: Axis = ..., **options: Unpack[_Logits]) -> _Lazy: ...
@overload
def entropy(logits: ArrayLike, axis: Axis = ..., **options: Unpack[_Logits]) -> Array: ...

@overload
def cross_entropy(logits: _Lazy, labels: ArrayLike, *, return_argmax: Literal[False] = ...,
    **options: Unpack[_AxisLoss]) -> _Lazy: ...
@overload
def cross_entropy(logits: ArrayLike, labels: _Lazy, *, return_argmax: Literal[False] = ...,
    **options: Unpack[_AxisLoss]) -> _Lazy: ...
@overload
def cross_entropy(logits: ArrayLike, labels: ArrayLike, *, return_argmax: Literal[False] = ...,
    **options: Unpack[_AxisLoss]) -> Array: ...
@overload
def cross_entropy(logits: _Lazy, labels: ArrayLike, *, return_argmax: Literal[True],
    **options: Unpack[_AxisLoss]) -> tuple[_Lazy, _Lazy]: ...
@overload
def cross_entropy(logits: ArrayLike, labels: _Lazy, *, return_argmax: Literal[True],
    **options: Unpack[_AxisLoss]) -> tuple[_Lazy, _Lazy]: ...
@overload
def cross_entropy(logits: ArrayLike, labels: ArrayLike, *, return_argmax: Literal[True],
    **options: Unpack[_AxisLoss]) -> tuple[Array, Array]: ...
@overload
def cross_entropy(logits: ArrayLike, labels: ArrayLike, *, return_argmax: bool = ...,
    **options: Unpack[_AxisLoss]) -> Any: ...

@overload
def cross_entropy_and_grad(logits: _Lazy, labels: ArrayLike, *, wrt: str = ...,
    return_argmax: Literal[False] = ...,
    **options: Unpack[_AxisLossGrad]) -> tuple[_Lazy, _Lazy]: ...
@overload
def cross_entropy_and_grad(logits: ArrayLike, labels: _Lazy, *, wrt: str = ...,
    return_argmax: Literal[False] = ...,
    **options: Unpack[_AxisLossGrad]) -> tuple[_Lazy, _Lazy]: ...
@overload
def cross_entropy_and_grad(logits: ArrayLike, labels: ArrayLike, *, wrt: str = ...,
    return_argmax: Literal[False] = ...,
    **options: Unpack[_AxisLossGrad]) -> tuple[Array, Array]: ...
@overload
def cross_entropy_and_grad(logits: _Lazy, labels: ArrayLike, *, wrt: str = ...,
    return_argmax: Literal[True],
    **options: Unpack[_AxisLossGrad]) -> tuple[_Lazy, _Lazy, _Lazy]: ...
@overload
def cross_entropy_and_grad(logits: ArrayLike, labels: _Lazy, *, wrt: str = ...,
    return_argmax: Literal[True],
    **options: Unpack[_AxisLossGrad]) -> tuple[_Lazy, _Lazy, _Lazy]: ...
@overload
def cross_entropy_and_grad(logits: ArrayLike, labels: ArrayLike, *, wrt: str = ...,
    return_argmax: Literal[True],
    **options: Unpack[_AxisLossGrad]) -> tuple[Array, Array, Array]: ...
@overload
def cross_entropy_and_grad(logits: ArrayLike, labels: ArrayLike, *, wrt: Sequence[str] = ...,
    return_argmax: bool = ..., **options: Unpack[_AxisLossGrad]) -> tuple[Any, ...]: ...

@overload
def binary_cross_entropy(logits: _Lazy, labels: ArrayLike,
    **options: Unpack[_Binary]) -> _Lazy: ...
@overload
def binary_cross_entropy(logits: ArrayLike, labels: _Lazy,
    **options: Unpack[_Binary]) -> _Lazy: ...
@overload
def binary_cross_entropy(logits: ArrayLike, labels: ArrayLike,
    **options: Unpack[_Binary]) -> Array: ...

@overload
def binary_cross_entropy_and_grad(logits: _Lazy, labels: ArrayLike, *, wrt: str = ...,
    **options: Unpack[_BinaryGrad]) -> tuple[_Lazy, _Lazy]: ...
@overload
def binary_cross_entropy_and_grad(logits: ArrayLike, labels: _Lazy, *, wrt: str = ...,
    **options: Unpack[_BinaryGrad]) -> tuple[_Lazy, _Lazy]: ...
@overload
def binary_cross_entropy_and_grad(logits: ArrayLike, labels: ArrayLike, *, wrt: str = ...,
    **options: Unpack[_BinaryGrad]) -> tuple[Array, Array]: ...
@overload
def binary_cross_entropy_and_grad(logits: ArrayLike, labels: ArrayLike, *,
    wrt: Sequence[str] = ..., **options: Unpack[_BinaryGrad]) -> tuple[Any, ...]: ...

@overload
def kl_divergence(p_logits: _Lazy, q_logits: ArrayLike,
    **options: Unpack[_Divergence]) -> _Lazy: ...
@overload
def kl_divergence(p_logits: ArrayLike, q_logits: _Lazy,
    **options: Unpack[_Divergence]) -> _Lazy: ...
@overload
def kl_divergence(p_logits: ArrayLike, q_logits: ArrayLike,
    **options: Unpack[_Divergence]) -> Array: ...

@overload
def kl_divergence_and_grad(p_logits: _Lazy, q_logits: ArrayLike, *, wrt: str = ...,
    **options: Unpack[_DivergenceGrad]) -> tuple[_Lazy, _Lazy]: ...
@overload
def kl_divergence_and_grad(p_logits: ArrayLike, q_logits: _Lazy, *, wrt: str = ...,
    **options: Unpack[_DivergenceGrad]) -> tuple[_Lazy, _Lazy]: ...
@overload
def kl_divergence_and_grad(p_logits: ArrayLike, q_logits: ArrayLike, *, wrt: str = ...,
    **options: Unpack[_DivergenceGrad]) -> tuple[Array, Array]: ...
@overload
def kl_divergence_and_grad(p_logits: ArrayLike, q_logits: ArrayLike, *,
    wrt: Sequence[str] = ..., **options: Unpack[_DivergenceGrad]) -> tuple[Any, ...]: ...

@overload
def linear_cross_entropy(x: _Lazy, w: ArrayLike, labels: ArrayLike, *,
    return_argmax: Literal[False] = ..., **options: Unpack[_Loss]) -> _Lazy: ...
@overload
def linear_cross_entropy(x: _Features, w: _Lazy, labels: ArrayLike, *,
    return_argmax: Literal[False] = ..., **options: Unpack[_Loss]) -> _Lazy: ...
@overload
def linear_cross_entropy(x: _Features, w: ArrayLike, labels: _Lazy, *,
    return_argmax: Literal[False] = ..., **options: Unpack[_Loss]) -> _Lazy: ...
@overload
def linear_cross_entropy(x: _Features, w: ArrayLike, labels: ArrayLike, *,
    return_argmax: Literal[False] = ..., **options: Unpack[_Loss]) -> Array: ...
@overload
def linear_cross_entropy(x: _Lazy, w: ArrayLike, labels: ArrayLike, *, return_argmax: Literal[True],
    **options: Unpack[_Loss]) -> tuple[_Lazy, _Lazy]: ...
@overload
def linear_cross_entropy(x: _Features, w: _Lazy, labels: ArrayLike, *, return_argmax: Literal[True],
    **options: Unpack[_Loss]) -> tuple[_Lazy, _Lazy]: ...
@overload
def linear_cross_entropy(x: _Features, w: ArrayLike, labels: _Lazy, *, return_argmax: Literal[True],
    **options: Unpack[_Loss]) -> tuple[_Lazy, _Lazy]: ...
@overload
def linear_cross_entropy(x: _Features, w: ArrayLike, labels: ArrayLike, *,
    return_argmax: Literal[True], **options: Unpack[_Loss]) -> tuple[Array, Array]: ...
@overload
def linear_cross_entropy(x: _Features, w: ArrayLike, labels: ArrayLike, *,
    return_argmax: bool = ..., **options: Unpack[_Loss]) -> Any: ...

@overload
def linear_cross_entropy_and_grad(x: _Lazy, w: ArrayLike, labels: ArrayLike, *,
    wrt: tuple[str, ...] = ..., return_argmax: Literal[False] = ...,
    **options: Unpack[_LossGrad]) -> tuple[_Lazy, tuple[_Lazy, ...]]: ...
@overload
def linear_cross_entropy_and_grad(x: _Features, w: _Lazy, labels: ArrayLike, *,
    wrt: tuple[str, ...] = ..., return_argmax: Literal[False] = ...,
    **options: Unpack[_LossGrad]) -> tuple[_Lazy, tuple[_Lazy, ...]]: ...
@overload
def linear_cross_entropy_and_grad(x: _Features, w: ArrayLike, labels: _Lazy, *,
    wrt: tuple[str, ...] = ..., return_argmax: Literal[False] = ...,
    **options: Unpack[_LossGrad]) -> tuple[_Lazy, tuple[_Lazy, ...]]: ...
@overload
def linear_cross_entropy_and_grad(x: _Features, w: ArrayLike, labels: ArrayLike, *,
    wrt: tuple[str, ...] = ..., return_argmax: Literal[False] = ...,
    **options: Unpack[_LossGrad]) -> tuple[Array, tuple[Array, ...]]: ...
@overload
def linear_cross_entropy_and_grad(x: _Lazy, w: ArrayLike, labels: ArrayLike, *,
    wrt: tuple[str, ...] = ..., return_argmax: Literal[True],
    **options: Unpack[_LossGrad]) -> tuple[_Lazy, tuple[_Lazy, ...], _Lazy]: ...
@overload
def linear_cross_entropy_and_grad(x: _Features, w: _Lazy, labels: ArrayLike, *,
    wrt: tuple[str, ...] = ..., return_argmax: Literal[True],
    **options: Unpack[_LossGrad]) -> tuple[_Lazy, tuple[_Lazy, ...], _Lazy]: ...
@overload
def linear_cross_entropy_and_grad(x: _Features, w: ArrayLike, labels: _Lazy, *,
    wrt: tuple[str, ...] = ..., return_argmax: Literal[True],
    **options: Unpack[_LossGrad]) -> tuple[_Lazy, tuple[_Lazy, ...], _Lazy]: ...
@overload
def linear_cross_entropy_and_grad(x: _Features, w: ArrayLike, labels: ArrayLike, *,
    wrt: tuple[str, ...] = ..., return_argmax: Literal[True],
    **options: Unpack[_LossGrad]) -> tuple[Array, tuple[Array, ...], Array]: ...
@overload
def linear_cross_entropy_and_grad(x: _Features, w: ArrayLike, labels: ArrayLike, *,
    wrt: Sequence[str] = ..., return_argmax: bool = ...,
    **options: Unpack[_LossGrad]) -> tuple[Any, ...]: ...

@overload
def log_softmax_top_k(logits: _Lazy, k: int, axis: int = ...,
    **options: Unpack[_Logits]) -> tuple[_Lazy, _Lazy]: ...
@overload
def log_softmax_top_k(logits: ArrayLike, k: int, axis: int = ...,
    **options: Unpack[_Logits]) -> tuple[Array, Array]: ...

@overload
def categorical(logits: _Lazy, axis: int = ..., *, top_k: int | None = ...,
    top_p: float | None = ..., rng: Any = ..., **options: Unpack[_Logits]) -> _Lazy: ...
@overload
def categorical(logits: ArrayLike, axis: int = ..., *, top_k: int | None = ...,
    top_p: float | None = ..., rng: Any = ..., **options: Unpack[_Logits]) -> Array: ...

@overload
def bernoulli(p: _Lazy, shape: int | Sequence[Any] | None = ..., *, rng: Any = ...) -> _Lazy: ...
@overload
def bernoulli(p: ArrayLike, shape: int | Sequence[Any] | None = ..., *,
    rng: Any = ...) -> Array: ...

@overload
def dropout(x: _Lazy, p: SupportsFloat, *, rng: Any = ...,
    return_mask: Literal[False] = ...) -> _Lazy: ...
@overload
def dropout(x: ArrayLike, p: SupportsFloat, *, rng: Any = ...,
    return_mask: Literal[False] = ...) -> Array: ...
@overload
def dropout(x: _Lazy, p: SupportsFloat, *, rng: Any = ...,
    return_mask: Literal[True]) -> tuple[_Lazy, _Lazy]: ...
@overload
def dropout(x: ArrayLike, p: SupportsFloat, *, rng: Any = ...,
    return_mask: Literal[True]) -> tuple[Array, Array]: ...
@overload
def dropout(x: ArrayLike, p: SupportsFloat, *, rng: Any = ..., return_mask: bool = ...) -> Any: ...

@overload
def dropout_grad(dy: _Lazy, mask: ArrayLike, p: SupportsFloat) -> _Lazy: ...
@overload
def dropout_grad(dy: ArrayLike, mask: _Lazy, p: SupportsFloat) -> _Lazy: ...
@overload
def dropout_grad(dy: ArrayLike, mask: ArrayLike, p: SupportsFloat) -> Array: ...

@overload
def max_pool2d(x: _Lazy, kernel: Pair, stride: Pair | None = ..., padding: Pair = ..., *,
    ceil_mode: bool = ..., return_indices: Literal[False] = ...) -> _Lazy: ...
@overload
def max_pool2d(x: ArrayLike, kernel: Pair, stride: Pair | None = ..., padding: Pair = ..., *,
    ceil_mode: bool = ..., return_indices: Literal[False] = ...) -> Array: ...
@overload
def max_pool2d(x: _Lazy, kernel: Pair, stride: Pair | None = ..., padding: Pair = ..., *,
    ceil_mode: bool = ..., return_indices: Literal[True]) -> tuple[_Lazy, _Lazy]: ...
@overload
def max_pool2d(x: ArrayLike, kernel: Pair, stride: Pair | None = ..., padding: Pair = ..., *,
    ceil_mode: bool = ..., return_indices: Literal[True]) -> tuple[Array, Array]: ...
@overload
def max_pool2d(x: ArrayLike, kernel: Pair, stride: Pair | None = ..., padding: Pair = ..., *,
    ceil_mode: bool = ..., return_indices: bool = ...) -> Any: ...

@overload
def max_pool2d_grad(dy: _Lazy, indices: ArrayLike, shape: Sequence[Any]) -> _Lazy: ...
@overload
def max_pool2d_grad(dy: ArrayLike, indices: _Lazy, shape: Sequence[Any]) -> _Lazy: ...
@overload
def max_pool2d_grad(dy: ArrayLike, indices: ArrayLike, shape: Sequence[Any]) -> Array: ...

@overload
def avg_pool2d(x: _Lazy, kernel: Pair, stride: Pair | None = ..., padding: Pair = ...,
    **options: Unpack[_Average]) -> _Lazy: ...
@overload
def avg_pool2d(x: ArrayLike, kernel: Pair, stride: Pair | None = ..., padding: Pair = ...,
    **options: Unpack[_Average]) -> Array: ...

@overload
def avg_pool2d_grad(dy: _Lazy, shape: Sequence[Any], kernel: Pair, stride: Pair | None = ...,
    padding: Pair = ..., **options: Unpack[_Average]) -> _Lazy: ...
@overload
def avg_pool2d_grad(dy: ArrayLike, shape: Sequence[Any], kernel: Pair, stride: Pair | None = ...,
    padding: Pair = ..., **options: Unpack[_Average]) -> Array: ...

@overload
def im2col(x: _Lazy, kernel: Pair, stride: Pair = ..., padding: Pair = ...,
    dilation: Pair = ...) -> _Lazy: ...
@overload
def im2col(x: ArrayLike, kernel: Pair, stride: Pair = ..., padding: Pair = ...,
    dilation: Pair = ...) -> Array: ...

@overload
def col2im(cols: _Lazy, shape: Sequence[Any], kernel: Pair, stride: Pair = ..., padding: Pair = ...,
    dilation: Pair = ...) -> _Lazy: ...
@overload
def col2im(cols: ArrayLike, shape: Sequence[Any], kernel: Pair, stride: Pair = ...,
    padding: Pair = ..., dilation: Pair = ...) -> Array: ...
