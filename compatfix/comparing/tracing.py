"""The trace of a run's first steps: the weights at the start, then each step's data, loss, gradient and update."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from compatfix.comparing import RECORD, TRACED_STEPS, settings, sketches
from compatfix.core import guard
from compatfix.core.protocols import Tensor
from compatfix.core.tensors import spread
from compatfix.training.runs.batches import IGNORED, field, is_tensor
from compatfix.training.runs.loop import Listener, Loop, innermost
from compatfix.training.scaling import COUNT

_FIELDS, _SHAPES, _VALUES = 16, 4, 2**20  # that are kept of a batch; of a field's micro-batches; and of one tensor
_LONGEST = 4096  # micro-batches, for a loop whose steps are not seen


class Tracer(Listener):
    """After each step it gives `stepped` the trace and the settings, and whether it is done.

    Only `with_values` does it take sketches, digests and losses. Otherwise it notes sizes, shapes and counts.
    """

    def __init__(self, loop: Loop, stepped: Callable[[dict[str, Any], bool], None], with_values: bool) -> None:
        self._loop, self._stepped, self._with_values = loop, stepped, with_values
        self.trace: dict[str, Any] = {"steps": []}
        self.settings: dict[str, Any] = {}
        self._micro_batches, self._updates, self._failed = 0, 0, False
        self._begin()
        self.stop = loop.listen(self)

    def _begin(self) -> None:
        self._step: dict[str, Any] = {"data": {}}
        self._digests: dict[str, Any] = {}
        self._losses: list[Tensor] = []
        self._batch: dict[str, Any] = {}
        self._sampled: dict[str, tuple[list[Tensor], Tensor, Tensor]] = {}

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """An error of compatfix's own ends the trace, and not the run."""
        try:
            yield
        except Exception as error:
            self._failed = True
            guard.turn_off([RECORD], error)

    def _groups(self) -> dict[str, list[Tensor]]:
        return sketches.grouped(self._loop.model.named_parameters())

    @contextmanager
    def micro_batch(self, batch: Any) -> Iterator[None]:
        self._micro_batches += 1
        self._batch, random = dict(batch) if isinstance(batch, Mapping) else {}, None
        with self._guarded():
            if "sizes" not in self.trace and not self._failed:
                self.trace["first_step"], self.settings = self._loop.step, settings.of(self._loop)
                self.trace.update(sketches.of_weights(self._groups(), self._with_values))
            random = sketches.random_state() if self._with_values else None
        yield
        with self._guarded():
            self.drew(random)
            self._note_batch()
        if self._micro_batches > _LONGEST or self._failed:
            self._tell(done=True)

    def drew(self, before: str | None) -> None:
        """Note it if random numbers were drawn since the generators had that state."""
        if before and before != (after := sketches.random_state()):
            self._step["random"] = after

    def forward(self, inputs: Mapping[str, Any]) -> None:
        """What the model is given counts. The batch keeps its labels, which an override may have taken out."""
        self._batch = {**{name: one for name, one in self._batch.items() if name == "labels"}, **inputs}

    def _note_batch(self) -> None:
        tensors = {str(name): one for name, one in self._batch.items() if is_tensor(one) and name != COUNT}
        for name in sorted(one for one in tensors if one.isidentifier() or one.isdigit())[:_FIELDS]:
            tensor = tensors[name].detach()
            if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_complex():
                continue
            entry = self._step["data"].setdefault(name, {"shapes": [], "count": 0})
            entry["shapes"] += ["x".join(map(str, tensor.shape))] * (len(entry["shapes"]) < _SHAPES)
            counted = tensor.ne(IGNORED) if name.endswith("labels") else tensor.ne(0) if "mask" in name else None
            entry["count"] += tensor.numel() if counted is None else int(counted.sum())
            if not self._with_values:
                continue
            if tensor.is_floating_point():  # another machine may round it differently
                self._digests[name] = [
                    *self._digests.get(name, []),
                    spread(tensor, 512).cpu(),
                ]
                entry["sketch"] = sketches.of(sketches.sample(self._digests[name]))
            else:
                digest = self._digests.setdefault(name, hashlib.sha256())
                digest.update(tensor.reshape(-1)[:: tensor.numel() // _VALUES | 1].long().cpu().numpy().tobytes())
                entry["digest"] = digest.hexdigest()[:8]
        self._count_ends(field(tensors, "input_ids"), field(tensors, "attention_mask"))

    def _count_ends(self, ids: Tensor | None, mask: Tensor | None) -> None:
        tokenizer = self._loop.tokenizer
        bos, eos = (getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "eos"))
        if ids is None or ids.ndim == 0:
            return
        real = mask.ne(0) if mask is not None and mask.shape == ids.shape else torch.ones_like(ids, dtype=torch.bool)
        for name, token in (("bos", bos), ("eos", eos)):
            if isinstance(token, int):
                found = ids.eq(token) & real
                if bos == eos:  # then it is a bos while only its like come before it in the row
                    leading = (real & ~found).cumsum(-1).eq(0)
                    found &= leading if name == "bos" else ~leading
                self._step[name] = self._step.get(name, 0) + int(found.sum())

    def loss(self, loss: Tensor) -> None:
        if self._with_values and is_tensor(loss):
            self._losses.append(loss.detach().float().mean())

    def gradients(self) -> None:
        with self._guarded():
            self._step["rate"] = max(
                float(group.get("lr") or 0) for group in innermost(self._loop.optimizer).param_groups
            )
            for name, tensors in self._groups().items() if self._with_values else ():
                if name in self.trace.get("sizes", ()) and any(one.grad is not None for one in tensors):
                    gradient = sketches.sample(tensors, gradient=True) / self._loop.gradient_scale
                    self._sampled[name] = tensors, sketches.sample(tensors), gradient

    def update(self, skipped: bool, last: bool) -> None:
        with self._guarded():
            step, names = self._step, self.trace.get("sizes", ())
            step["loss"] = f"{sum(map(float, self._losses)):.7g}" if self._losses else None
            taken = [None if skipped else self._sampled.get(name) for name in names]
            step["gradient"] = [one and sketches.of(one[2]) for one in taken]
            step["update"] = [one and sketches.of_update(one[1], sketches.sample(one[0]), one[2]) for one in taken]
            self.trace["steps"] += [step] * ("sizes" in self.trace and not self._failed)
        self._begin()
        self._updates += 1
        self._tell(done=last or self._failed or self._updates >= TRACED_STEPS)

    def _tell(self, done: bool) -> None:
        if done:
            self.stop()
        self._stepped({"settings": self.settings, "trace": self.trace} if self.trace["steps"] else {}, done)
