"""Dropout on a processor, from a stream of its own.

torch's global stream serves one thread at a time, and draws a mask several times slower.
"""

from collections.abc import Callable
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
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        return func(*args, **kwargs)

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
            with seeded(int(self._bits.random_raw())):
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
