"""Filter logits with a helper of 4.38, which was the first of these names to go, and step with transformers' AdamW."""

from __future__ import annotations

import torch
import transformers

from compatfix.probes import Finding, any_of, crash


def _filtering() -> str | None:
    kept = transformers.top_k_top_p_filtering(torch.tensor([[1.0, 3.0, 2.0]]), top_k=2).isfinite()
    return None if kept.tolist() == [[False, True, True]] else "other logits are kept"


def _optimizer() -> str | None:
    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.zeros(1)
    transformers.AdamW([weight], lr=1.0).step()
    return None if weight.item() == 1 else "it decays by default, as torch's does"


def probe() -> Finding:
    cases = {"top_k_top_p_filtering": _filtering, "AdamW": _optimizer}
    return any_of({name: crash(case, name) or case() for name, case in cases.items()}, "both names work as they did")
