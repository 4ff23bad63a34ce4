"""Circumstances of the setting of a run, and its loss."""

from __future__ import annotations

from compatfix.core.versions import Span
from compatfix.doctor.circumstances.answers import (
    BY_TOKEN,
    CAUSAL,
    CHECK,
    DATA,
    LOG,
    Answer,
    Circumstance,
    above_one,
    agreed,
    at_most,
    every,
    in_config,
    negated,
    several_epochs,
    uneven,
    uses,
)
from compatfix.doctor.folders import scale
from compatfix.doctor.folders.history import number
from compatfix.doctor.folders.releases import COUNTED
from compatfix.doctor.folders.run import SavedRun
from compatfix.source.documents import strings, table

_GIVE_NO_COUNT = ("4.47.0", "4.48.0")  # to the model's loss


def _cut_short(run: SavedRun, version: str) -> Answer:
    history, steps = run.history, run.accumulation or 1
    if history.streamed is not False:
        return None
    batches = history.batches(steps)
    if not Span(fixed="4.52.0").covers(version) or (batches and history.step <= batches // steps):
        return False
    # From 4.47 it also depends on the number of rows, which is not saved.
    return uneven(run, version) if Span(fixed="4.47.0").covers(version) else at_most(uneven(run, version))


def _ended_short(run: SavedRun, version: str) -> Answer:
    planned, asked = number(run.option("max_steps")), number(run.option("num_train_epochs"))
    if planned is None or asked is None or run.history.epoch is None:
        return None
    ended = run.history.step == run.history.state.get("max_steps")
    return planned <= 0 and (run.history.epoch < 0.99 * asked if ended else at_most(uneven(run, version)))


def _misscaled(run: SavedRun, version: str) -> Answer:
    factors = scale.possible(run, version)
    return None if factors is None else agreed(factor != scale.Factors() for factor in factors)


def weighs_batches_alike(run: SavedRun, version: str) -> Answer:
    """Whether a loss over tokens may have been averaged within each micro-batch, and not over the step."""
    means = scale.losses(run, version) != {COUNTED} or version in _GIVE_NO_COUNT
    packed = run.uses("packing") and Span(fixed="4.46.0").covers(version)
    return at_most(every([means, not packed, run.is_a(*BY_TOKEN), run.trainer in ("", "SFT", None)]))


def _miscounted(run: SavedRun, version: str) -> Answer:
    if COUNTED not in scale.losses(run, version) or run.is_a(*BY_TOKEN) is False:
        return False
    if Span(fixed="4.46.2").covers(version):
        return at_most(negated(run.is_a(*CAUSAL)))
    if version in _GIVE_NO_COUNT:
        return False
    virtual_tokens = bool(run.folder.adapter.get("num_virtual_tokens"))
    if Span("5.10.0").covers(version) and run.is_a("ForCausalLM") and not virtual_tokens:
        return False
    return at_most(run.is_a(*CAUSAL, "ForConditionalGeneration"))


def _reentrant(run: SavedRun, version: str) -> Answer:
    options = table(run.option("activation_checkpointing_kwargs") or run.option("gradient_checkpointing_kwargs"))
    default = bool(options) or bool(Span(fixed="5.0.0").covers(version))
    on = run.uses("gradient_checkpointing", "activation_checkpointing")
    return every([on, bool(options.get("use_reentrant", default))]) if run.has_arguments else None


def _scheduler_options(run: SavedRun, version: str) -> Answer:
    layer_wise = "layerwise" in "".join(strings(run.option("optim"))) and bool(Span(fixed="4.52.0").covers(version))
    ignoring = run.option("lr_scheduler_type") == "inverse_sqrt" or layer_wise
    return every([run.uses("lr_scheduler_kwargs"), ignoring]) if run.has_arguments else None


_C = Circumstance
CIRCUMSTANCES = {
    "always": _C("the packages are used together", lambda run, _: True),
    "old-code": _C("the script was written for an earlier release"),
    "new-code": _C("the script was written for a later release"),
    "accumulation": _C("gradient_accumulation_steps is above 1", lambda run, _: above_one(run.accumulation)),
    "several-ranks": _C("there are several ranks", lambda run, _: above_one(run.ranks)),
    "several-devices": _C("device_map splits the model"),
    "several-epochs": _C("there is more than one epoch", several_epochs),
    "ddp": _C("the ranks use DDP", lambda run, _: negated(run.runs_on("FSDP", "DEEPSPEED", "XLA", "TPU"))),
    "fsdp": _C("fsdp is on", lambda run, _: run.runs_on("FSDP")),
    "sharded-optimizer-lost": _C("it saves SHARDED_STATE_DICT, with FSDP 1 or an accelerate before 1.13"),
    "xla": _C("it runs on XLA", lambda run, _: run.runs_on("XLA", "TPU")),
    "cuda": _C("it runs on CUDA", lambda run, _: at_most(negated(run.uses("use_cpu", "no_cuda")))),
    "bf16": _C("bf16 is on", uses("bf16")),
    "fp16": _C("fp16 is on", uses("fp16")),
    "compiled": _C("torch_compile is on", uses("torch_compile")),
    "tokens-averaged": _C("average_tokens_across_devices is on", uses("average_tokens_across_devices")),
    "xla-checkpointing": _C(
        "xla_fsdp_grad_ckpt is on", lambda run, _: bool(table(run.option("fsdp_config")).get("xla_fsdp_grad_ckpt"))
    ),
    "reentrant-checkpointing": _C("gradient_checkpointing is reentrant", _reentrant),
    "weight-decay": _C("weight_decay is above 0", uses("weight_decay")),
    "ignored-scheduler-options": _C("lr_scheduler_kwargs is given to a schedule that drops it", _scheduler_options),
    "misscaled": _C("the release scales this model's loss wrongly for gradient_accumulation_steps", _misscaled, CHECK),
    "equal-weights": _C("micro-batches hold different numbers of loss tokens", weighs_batches_alike, DATA),
    "miscounted": _C("the first label of a sequence is not masked", _miscounted, DATA),
    "window-cut-short": _C("an epoch ends within an accumulation window", _cut_short, DATA),
    "ended-short": _C(
        "num_train_epochs sets the length, and an epoch ends within an accumulation window", _ended_short, DATA
    ),
    "epoch-stopped": _C(
        "a callback stops an epoch inside an accumulation window", lambda *both: at_most(several_epochs(*both))
    ),
    "router-loss": _C("output_router_logits is on", lambda run, _: in_config(run, "output_router_logits")),
    "label-smoothing": _C("label_smoothing_factor is above 0", uses("label_smoothing_factor")),
    "assigned-loss": _C("a module is assigned to model.loss_function"),
    "non-finite-loss": _C("a loss is not finite", lambda run, _: True if run.history.dead_from else None, LOG),
}
