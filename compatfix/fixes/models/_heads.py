"""Whether weights that a config calls tied really are."""

from __future__ import annotations

import sys

from compatfix.core.protocols import Tensor


def differ(one: Tensor, other: Tensor) -> bool:
    """Whether two matrices of one shape hold other values. False where they are sharded, quantized or not loaded."""
    torch = sys.modules["torch"]
    # Comparing sharded weights would be a collective, which the other ranks may never join.
    whole = all(
        type(weight) is torch.nn.Parameter and weight.ndim == 2 and not weight.is_meta for weight in (one, other)
    )
    if one is other or not whole or one.shape != other.shape:
        return False
    # The first row nearly always settles it, without a copy of the matrix.
    return any(not torch.equal(one[:rows], other[:rows].to(one)) for rows in (1, len(one)))
