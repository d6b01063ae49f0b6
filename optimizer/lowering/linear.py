"""Matrix products."""

import jax.numpy as jnp

from optimizer.lowering.graph import Node
from optimizer.lowering.table import lowers
from optimizer.lowering.tensors import Tensor, cast


@lowers("MatMul")
def matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return cast(a @ b, a.dtype)


@lowers("Gemm")
def gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    alpha, beta = node.attrs["alpha"], node.attrs["beta"]
    y = (a.mT if node.attrs["transA"] and a.ndim > 1 else a) @ (b.T if node.attrs["transB"] else b)
    if alpha != 1:
        y = alpha * y
    if c is not None and beta != 0:
        y = y + (c if beta == 1 else beta * c)
    return cast(y, a.dtype)


@lowers("Einsum")
def einsum(node: Node, *xs: Tensor) -> Tensor:
    return cast(jnp.einsum(node.attrs["equation"].replace(" ", ""), *xs), xs[0].dtype)
