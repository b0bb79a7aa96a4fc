"""Dropout on a processor, from a stream of its own.

torch's global stream serves one thread at a time, and draws a mask several times slower.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedspan.neural.threads import seeded


class OwnDropout(TorchFunctionMode):
    """Draws the masks of dropout, also within attention, from `key`."""

    def __init__(self, key: int) -> None:
        super().__init__()
        self._bits = np.random.PCG64(key)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.dropout:
            return self._dropout(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if func is functional.multi_head_attention_forward:
            if _is_plain_self_attention(*args, **kwargs):
                return self._self_attention(*args, **kwargs), None
            with self._torchs_stream():
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _torchs_stream(self) -> AbstractContextManager[object]:
        return seeded(int(self._bits.random_raw()))

    def _dropout(self, x: Tensor, p: float, training: bool = True, inplace: bool = False) -> Tensor:
        if not (training and 0 < p < 1):
            return functional.dropout(x, p, training, inplace)
        draws = self._bits.random_raw(-(-x.numel() // 2)).view(np.uint32)[: x.numel()]
        mask = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))
        values = mask.view(-1).numpy()
        np.multiply(draws >= int(p * 2**32), values.dtype.type(1 / (1 - p)), out=values)
        mask = mask.to(x.dtype)
        return x.mul_(mask) if inplace else x * mask

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        attend = functional.scaled_dot_product_attention
        if not dropout_p:
            return attend(query, key, value, attn_mask, 0.0, is_causal, **options)
        if is_causal or options.get("enable_gqa"):
            with self._torchs_stream():
                return attend(query, key, value, attn_mask, dropout_p, is_causal, **options)
        scale = query.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]
        scores = (query * scale) @ key.mT
        if attn_mask is None:
            return self._dropout(scores.softmax(dim=-1), dropout_p) @ value
        if attn_mask.dtype == torch.bool:
            attn_mask = attn_mask.to(scores.dtype).log()
        # A query that may see no key gives zeros, as in torch.
        sees = (attn_mask > -torch.inf).any(dim=-1, keepdim=True)
        shares = (scores + attn_mask.masked_fill(~sees, 0)).softmax(dim=-1)
        return (self._dropout(shares, dropout_p) @ value) * sees

    def _self_attention(self, *args: Any, **options: Any) -> Tensor:
        x, _, _, width, heads, weight, bias, _, _, _, p, out_weight, out_bias = args
        (steps, rows, _), mask, padding = x.shape, options["attn_mask"], options["key_padding_mask"]
        if mask is not None and mask.ndim == 3:
            mask = mask.view(rows, heads, steps, steps)
        if padding is not None:
            mask = padding[:, None, None] + (0 if mask is None else mask)
        projected = functional.linear(x, weight, bias).view(steps, rows, 3, heads, -1)
        query, key, value = projected.permute(2, 1, 3, 0, 4).contiguous().unbind()
        mixed = self._attention(query, key, value, mask, p if options["training"] else 0.0)
        mixed = mixed.permute(2, 0, 1, 3).reshape(steps, rows, width)
        return functional.linear(mixed, out_weight, out_bias)


def _is_plain_self_attention(*args: Any, **options: Any) -> bool:
    """As `nn.TransformerEncoderLayer` calls it, with any masks as numbers to add."""
    query, key, value, _, _, weight, _, key_bias, _, adds_zero, *_ = args
    masks = (options[name] for name in ("attn_mask", "key_padding_mask"))
    extras = (key_bias, options["static_k"], options["static_v"])
    return (
        query is key is value
        and query.ndim == 3
        and weight is not None
        and not (adds_zero or options["need_weights"] or options["is_causal"])
        and all(extra is None for extra in extras)
        and all(mask is None or mask.is_floating_point() for mask in masks)
    )
