"""Plainer forms of the operators that PyTorch's ONNX exporter refuses or gets wrong."""

from __future__ import annotations

from typing import Any

import torch
import torch._decomp
from torch.nn import functional

_aten = torch.ops.aten


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The exporter would leave out the dropout."""
    if not dropout_p:
        return NotImplemented
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is None:
        return torch.dropout(scores.softmax(-1), dropout_p, True) @ value
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    # A row that is wholly masked gives zeros, and no NaN in either pass.
    empty = (attn_mask == -torch.inf).all(-1, keepdim=True)
    weights = (scores + attn_mask.masked_fill(empty, 0)).softmax(-1).masked_fill(empty, 0)
    return torch.dropout(weights, dropout_p, True) @ value


TRAINING = {
    # The exporter would use the running statistics, even in training.
    **torch._decomp.get_decompositions([_aten._native_batch_norm_legit_functional]),
    _aten.scaled_dot_product_attention.default: _attention,
}


class Unfused(torch.overrides.TorchFunctionMode):
    """Writes out the kernels that PyTorch's transformer layers call in evaluation."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch._transformer_encoder_layer_fwd:
            op = _encoder_layer
        elif op is torch._native_multi_head_attention:
            op = _multi_head_attention
        return op(*args, **(kwargs or {}))


def _multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    q, k, v = (
        functional.linear(x, w, b).unflatten(2, (heads, width // heads)).transpose(1, 2)
        for x, w, b in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = q * (width // heads) ** -0.5 @ k.transpose(2, 3)
    if mask is not None:
        is_padding = mask_type == 1 and mask.ndim == 2
        scores = scores.masked_fill(
            (mask[:, None, None] if is_padding else mask).bool(), -torch.inf
        )
    shares = scores.softmax(-1)
    y = functional.linear((shares @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return y, (shares.mean(1) if average else shares) if need_weights else None


def _encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    projections, (gelu, norm_first, epsilon), norms, feed = (
        rest[:4],
        rest[4:7],
        rest[7:11],
        rest[11:15],
    )
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(h: Any) -> Any:
        arguments: list[Any] = [h, h, h, width, heads, *projections, mask, False, False, mask_type]
        return _multi_head_attention(*arguments)[0]

    def feed_forward(h: Any) -> Any:
        h = functional.linear(h, *feed[:2])
        return functional.linear(functional.gelu(h) if gelu else h.relu(), *feed[2:])

    for block, (scale, shift) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), scale, shift, epsilon)
    return x
