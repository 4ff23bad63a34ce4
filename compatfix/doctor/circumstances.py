"""The names that a record's `bites_if` may use: each in words, and how a run's folder shows it.

A test is given the run and a transformers release that it may have had. It answers None where the folder cannot tell.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Optional

from compatfix.core.record import Fix
from compatfix.core.versions import Span
from compatfix.doctor.runs import releases, scale
from compatfix.doctor.runs.history import number
from compatfix.doctor.runs.releases import COUNTED, MEAN_WITH_KWARGS
from compatfix.doctor.runs.run import Run
from compatfix.doctor.sources.documents import strings, table
from compatfix.fixes.loss.labels_shifted_twice import MODELS as SHIFTED_TWICE

Answer = Optional[bool]
_CAUSAL = ("ForCausalLM", "LMHeadModel")
_BY_TOKEN = (*_CAUSAL, "ForMaskedLM", "ForConditionalGeneration", "ForTokenClassification", "EncoderDecoderModel")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
_T5 = ("t5", "mt5", "umt5", "longt5", "switch_transformers")
_T5_VOCABULARIES = (32128, 250112, 256384)


class Circumstance(NamedTuple):
    """`words` follow "only if". `look` says where the user finds what the folder does not show."""

    words: str
    test: Callable[[Run, str], Answer] = lambda run, version: None
    look: str = "your script"


def every(answers: Iterable[Answer]) -> Answer:
    """Whether all hold."""
    found = set(answers)
    return False if False in found else None if None in found else True


def agreed(answers: Iterable[Answer]) -> Answer:
    """The answer, if all the possibilities give the same."""
    found = set(answers)
    return found.pop() if len(found) == 1 else None


def alternatives(fix: Fix) -> list[list[str]]:
    """A record's condition: it bites if all names of one list hold."""
    return [one.split(" and ") for one in (fix.bites_if or "unknown").split(" or ")]


def _not(answer: Answer) -> Answer:
    return None if answer is None else not answer


def _at_most(answer: Answer) -> Answer:
    """For what the folder can rule out, but never confirm."""
    return False if answer is False else None


def _above_one(count: int | None) -> Answer:
    return None if count is None else count > 1


def _uses(*names: str) -> Callable[[Run, str], Answer]:
    return lambda run, _: run.uses(*names)


def _configs(run: Run) -> list[dict[str, Any]]:
    return [run.folder.config, *(table(value) for key, value in run.folder.config.items() if key.endswith("_config"))]


def _in_config(run: Run, *keys: str) -> Answer:
    return any(config.get(key) for config in _configs(run) for key in keys) if run.folder.config else None


def _resumed(run: Run, _: str) -> Answer:
    if isinstance(recorded := run.part.get("resumed"), bool):
        return recorded
    if run.history.resumed_at is not None and run.is_last:
        return run.history.resumed_at > 0
    if run.uses("resume_from_checkpoint"):
        return True
    return False if run.option("save_strategy") == "no" else None  # train(resume_from_checkpoint=) leaves no mark


def _resumed_late(run: Run, version: str) -> Answer:
    start = number(run.part.get("first_step")) or run.history.resumed_at
    epoch = run.history.logged("epoch").get(int(start)) if start else None
    late = epoch > 1 and epoch % 1 > 0 if epoch is not None else _at_most(_several_epochs(run, version))
    return every([_resumed(run, version), late, _not(run.uses("ignore_data_skip"))])


def _several_epochs(run: Run, _: str) -> Answer:
    return None if run.history.epoch is None else run.history.epoch > 1


def _uneven(run: Run, _: str) -> Answer:
    if run.accumulation in (None, 1):
        return _above_one(run.accumulation)
    batches = run.history.batches(run.accumulation or 1)
    return None if batches is None else batches % (run.accumulation or 1) > 0


def _misplaced(run: Run, version: str) -> Answer:
    """Within the first epoch's whole windows, a resume lands right."""
    uneven, start = _uneven(run, version), number(run.part.get("first_step")) or run.history.resumed_at
    if not uneven or not start:
        return _at_most(uneven)
    return start >= (run.history.batches(run.accumulation or 1) or 0) // (run.accumulation or 1)


def _cut_short(run: Run, version: str) -> Answer:
    history, steps = run.history, run.accumulation or 1
    if history.streamed is not False:
        return None
    batches = history.batches(steps)
    if not Span(fixed="4.52.0").covers(version) or (batches and history.step <= batches // steps):
        return False
    # From 4.47 it also depends on the number of rows, which is not saved.
    return _uneven(run, version) if Span(fixed="4.47.0").covers(version) else _at_most(_uneven(run, version))


def _misscaled(run: Run, version: str) -> Answer:
    factors = scale.possible(run, version)
    return None if factors is None else agreed(one != scale.Factors() for one in factors)


def _equal_weights(run: Run, version: str) -> Answer:
    means = scale.losses(run, version) != {COUNTED}
    packed = run.uses("packing") and Span(fixed="4.46.0").covers(version)
    return _at_most(every([means, not packed, run.is_a(*_BY_TOKEN), run.trainer in ("", "SFT", None)]))


def _miscounted(run: Run, version: str) -> Answer:
    if COUNTED not in scale.losses(run, version) or run.is_a(*_BY_TOKEN) is False:
        return False
    if Span(fixed="4.46.2").covers(version):
        return _at_most(_not(run.is_a(*_CAUSAL)))
    if version in ("4.47.0", "4.48.0"):  # the loss is given no count
        return False
    virtual_tokens = bool(run.folder.adapter.get("num_virtual_tokens"))
    if Span("5.10.0").covers(version) and run.is_a("ForCausalLM") and not virtual_tokens:
        return False
    return _at_most(run.is_a(*_CAUSAL, "ForConditionalGeneration"))


def _eval_multiplied(run: Run, version: str) -> Answer:
    wrong = {COUNTED, MEAN_WITH_KWARGS} if Span(fixed="4.49.0").covers(version) else {MEAN_WITH_KWARGS}
    return agreed(kind in wrong for kind in scale.losses(run, version))


def _evaluated(run: Run, _: str) -> Answer:
    if run.history.evaluations or run.folder.names & {"eval_results.json"}:
        return True
    return False if run.history.log else None


def best_saved_step(run: Run) -> int | None:
    """The step of the best checkpoint that was saved."""
    metric = "".join(strings(run.option("metric_for_best_model"))) or "loss"
    scores = run.history.logged(metric if metric.startswith("eval_") else f"eval_{metric}")
    interval = number(run.history.state.get("save_steps")) if run.option("save_strategy") == "steps" else 1
    saved = [step for step in scores if step and (not interval or step % interval == 0 or step == run.history.step)]
    return max(saved, key=lambda step: scores[step] * (1 if run.option("greater_is_better") else -1), default=None)


def _best_missed(run: Run, _: str) -> Answer:
    best, kept = best_saved_step(run), "".join(strings(run.history.state.get("best_model_checkpoint")))
    if best is None or not run.has_arguments:
        return None
    return not (kept.endswith(f"-{best}") if kept else best == run.history.step)


def _best_loaded(run: Run, _: str) -> Answer:
    ended = not run.folder.is_checkpoint and run.history.finished
    return every([run.uses("load_best_model_at_end"), ended])


def _renamed(run: Run, version: str) -> Answer:
    if run.folder.adapter or run.runs_on("FSDP", "DEEPSPEED"):
        return False
    if not run.folder.config:
        return None
    family = run.architecture.partition("For")[0]
    types = [kind for config in _configs(run) for kind in strings(config.get("model_type"))]
    if not releases.renames(version, [run.architecture, f"{family}Model", *types]):
        # BERT's first checkpoints call the weights of a norm gamma and beta, and saving goes back to those names.
        return None if "bert" in types and Span("5.0.0").covers(version) else False
    kept = "".join(strings(run.history.state.get("best_model_checkpoint")))
    harmless = kept.endswith(f"-{run.history.step}") and not _resumed(run, version)  # the last weights are the best
    return True if _in_config(run, "vision_config", *_EXPERTS) and not harmless else None


def _own_model(run: Run, _: str) -> Answer:
    if run.folder.config.get("auto_map"):
        return True
    if not run.architecture:
        return None
    family = run.architecture.removesuffix("Model")
    return not any(map(releases.is_upstream, (run.architecture, f"{family}ForMaskedLM", f"{family}ForCausalLM")))


def _is_t5(run: Run) -> Answer:
    if run.folder.config:
        return run.folder.config.get("model_type") in _T5
    return _at_most(run.is_a("ForConditionalGeneration"))


def _resized(run: Run, _: str) -> Answer:
    return False if _is_t5(run) and run.folder.config.get("vocab_size") in _T5_VOCABULARIES else None


def _rope_changed(run: Run, _: str) -> Answer:
    if not run.folder.config:
        return None
    ropes = [table(config, "rope_parameters") for config in _configs(run)]
    lost = any(one.get("rope_type", "default") != "default" and one.get("rope_theta") in (None, 1e4) for one in ropes)
    return _at_most(lost or bool(any(ropes) and _in_config(run, "rope_theta")))


def _foreign_tokenizer(run: Run, _: str) -> Answer:
    generic = run.folder.tokenizer.get("tokenizer_class") in ("TokenizersBackend", "PreTrainedTokenizerFast")
    return _at_most(every([not generic, _in_config(run, "vocab_size")]))


def _head_apart(run: Run, _: str) -> Answer:
    saved = strings(run.folder.adapter.get("modules_to_save"))
    return _at_most(any("lm_head" in name or "embed" in name for name in saved))


def _reentrant(run: Run, version: str) -> Answer:
    options = table(run.option("activation_checkpointing_kwargs") or run.option("gradient_checkpointing_kwargs"))
    default = bool(options) or bool(Span(fixed="5.0.0").covers(version))
    on = run.uses("gradient_checkpointing", "activation_checkpointing")
    return every([on, bool(options.get("use_reentrant", default))]) if run.has_arguments else None


def _frozen_inputs(run: Run, version: str) -> Answer:
    """An adapter without a head of its own would have crashed."""
    if Span("5.0.0").covers(version) and run.is_a(*_BY_TOKEN, "ForSequenceClassification"):
        return False
    return _at_most(not run.folder.adapter or bool(run.folder.adapter.get("modules_to_save")))


def _unlisted_decoder(run: Run, version: str) -> Answer:
    if _in_config(run, "is_encoder_decoder") or run.is_a(*_CAUSAL, "ForConditionalGeneration") is False:
        return _at_most(every([_own_model(run, version), _not(_in_config(run, "is_encoder_decoder"))]))
    if run.is_a(*_CAUSAL):
        return _own_model(run, version) if run.architecture else False
    return True if run.architecture.startswith("Llava") else None


def _shifts_twice(run: Run, version: str) -> Answer:
    if not run.architecture:
        return _at_most(not run.endings)
    span = SHIFTED_TWICE.get(run.architecture)
    return span.covers(version) if span else False


def _scheduler_options(run: Run, version: str) -> Answer:
    layer_wise = "layerwise" in "".join(strings(run.option("optim"))) and bool(Span(fixed="4.52.0").covers(version))
    ignoring = run.option("lr_scheduler_type") == "inverse_sqrt" or layer_wise
    return every([run.uses("lr_scheduler_kwargs"), ignoring]) if run.has_arguments else None


def _grouped(run: Run, _: str) -> Answer:
    return run.option("train_sampling_strategy") == "group_by_length" or run.uses("group_by_length")


def _global_shuffle(run: Run, version: str) -> Answer:
    return table(run.option("accelerator_config")).get("use_seedable_sampler") is False or _grouped(run, version)


def _masked_prompts(run: Run, _: str) -> Answer:
    """Left unset, completion_only_loss follows the data."""
    off = run.option("completion_only_loss") is False
    return run.uses("completion_only_loss", "assistant_only_loss") or _at_most(not off)


def _data_seed(run: Run, _: str) -> Answer:
    return run.option("data_seed") not in (None, run.option("seed")) if run.has_arguments else None


def _trainer(*names: str) -> Callable[[Run, str], Answer]:
    return lambda run, _: None if run.trainer is None else run.trainer in names


_C = Circumstance
_DATA, _LOG, _CODE = "your data", "the run's output", "the model's code"
_CHECK = "`compatfix run --check` on the script"
CIRCUMSTANCES = {
    "always": _C("the packages are used together", lambda run, _: True),
    "unknown": _C("your script meets it"),
    "old-code": _C("the script was written for an earlier release"),
    # The setting.
    "accumulation": _C("gradient_accumulation_steps is above 1", lambda run, _: _above_one(run.accumulation)),
    "several-ranks": _C("there are several ranks", lambda run, _: _above_one(run.ranks)),
    "several-devices": _C("device_map splits the model"),
    "several-epochs": _C("there is more than one epoch", _several_epochs),
    "ddp": _C("the ranks use DDP", lambda run, _: _not(run.runs_on("FSDP", "DEEPSPEED", "XLA", "TPU"))),
    "fsdp": _C("fsdp is on", lambda run, _: run.runs_on("FSDP")),
    "sharded-optimizer-lost": _C("it saves SHARDED_STATE_DICT, with FSDP 1 or an accelerate before 1.13"),
    "xla": _C("it runs on XLA", lambda run, _: run.runs_on("XLA", "TPU")),
    "cuda": _C("it runs on CUDA", lambda run, _: _at_most(_not(run.uses("use_cpu", "no_cuda")))),
    "bf16": _C("bf16 is on", _uses("bf16")),
    "fp16": _C("fp16 is on", _uses("fp16")),
    "compiled": _C("torch_compile is on", _uses("torch_compile")),
    "tokens-averaged": _C("average_tokens_across_devices is on", _uses("average_tokens_across_devices")),
    "xla-checkpointing": _C(
        "xla_fsdp_grad_ckpt is on", lambda run, _: bool(table(run.option("fsdp_config")).get("xla_fsdp_grad_ckpt"))
    ),
    "reentrant-checkpointing": _C("gradient_checkpointing is reentrant", _reentrant),
    "weight-decay": _C("weight_decay is above 0", _uses("weight_decay")),
    "ignored-scheduler-options": _C("lr_scheduler_kwargs is given to a schedule that drops it", _scheduler_options),
    # The loss.
    "misscaled": _C("the release scales this model's loss wrongly for gradient_accumulation_steps", _misscaled, _CHECK),
    "equal-weights": _C("micro-batches hold different numbers of labels", _equal_weights, _DATA),
    "miscounted": _C("the first label of a row is not masked", _miscounted, _DATA),
    "window-cut-short": _C("an epoch ends within an accumulation window", _cut_short, _DATA),
    "router-loss": _C("output_router_logits is on", lambda run, _: _in_config(run, "output_router_logits")),
    "label-smoothing": _C("label_smoothing_factor is above 0", _uses("label_smoothing_factor")),
    "assigned-loss": _C("a module is assigned to model.loss_function"),
    "non-finite-loss": _C("a loss is not finite", lambda run, _: True if run.history.dead_from else None, _LOG),
    # Resuming and evaluating.
    "resumed": _C("the run is resumed with resume_from_checkpoint", _resumed, _LOG),
    "resumed-within-later-epoch": _C("resume_from_checkpoint starts within a later epoch", _resumed_late, _LOG),
    "uneven-epochs": _C("an epoch is not a whole number of accumulation windows", _misplaced, _DATA),
    "global-shuffle": _C("group_by_length is on or use_seedable_sampler off", _global_shuffle),
    "best-model-loaded": _C("load_best_model_at_end is on", _best_loaded),
    "best-step-unsaved": _C("the best score falls between two saves, or save_strategy is best", _best_missed, _LOG),
    "evaluated": _C("the model is evaluated", _evaluated),
    "evaluated-first": _C("evaluate() or predict() is called before train()"),
    "eval-loss-multiplied": _C("the release takes the model's loss for a sum", _eval_multiplied, _CODE),
    "second-eval-set": _C("a second set is evaluated"),
    "predicted": _C("predict() is called"),
    # The data.
    "data-seed": _C("data_seed is set", _data_seed),
    "length-grouping": _C("group_by_length or train_sampling_strategy groups the rows", _grouped),
    "persistent-workers": _C("dataloader_persistent_workers is on", _uses("dataloader_persistent_workers")),
    "own-sampler": _C("a sampler of your own shuffles by set_epoch"),
    "packing": _C("packing is on", _uses("packing")),
    "masked-prompts": _C("completion_only_loss or assistant_only_loss masks the prompts", _masked_prompts, _DATA),
    "flattened-rows": _C("rows are flattened without flash attention"),
    "eos-is-padding": _C("pad_token is eos_token"),
    "uneven-targets": _C("rows have different numbers of labels", look=_DATA),
    "foreign-tokenizer": _C("the tokenizer names another family's class", _foreign_tokenizer, "tokenizer_config.json"),
    # The model.
    "causal-model": _C("the model is a causal one", lambda run, _: run.is_a(*_CAUSAL)),
    "composite-model": _C("the model is a composite", lambda run, _: run.is_a("EncoderDecoderModel")),
    "multimodal-gemma3": _C("the model is Gemma 3", lambda run, _: run.is_a("Gemma3ForConditionalGeneration")),
    "no-task-in-name": _C("the model's class has no task in its name", lambda run, _: run.is_a("LMHeadModel")),
    "unlisted-decoder": _C("the decoder is not in the causal-LM list", _unlisted_decoder, _CODE),
    "shifts-twice": _C("the model is TrOCR, Donut, Git or another of those listed", _shifts_twice),
    "renamed-weights": _C("the model is saved under other names than it has", _renamed, _LOG),
    "own-layer-types": _C(
        "the model has layer types of its own", lambda run, _: _at_most(_in_config(run, "layer_types")), _CODE
    ),
    "own-model": _C("the model's code is your own or remote", _own_model),
    "own-buffers": _C("it registers a buffer with persistent=False", look=_CODE),
    "own-init": _C("its _init_weights works in place", look=_CODE),
    "own-head": _C("the model is flan-t5, mT5 or their like", lambda run, _: _is_t5(run)),
    "resized": _C("resize_token_embeddings is called", _resized),
    "rope-changed": _C("rope_scaling or rope_theta is set on a loaded config", _rope_changed),
    "frozen-inputs": _C("the embeddings are frozen and pass on no gradient", _frozen_inputs, _LOG),
    "head-trained-apart": _C("an adapter whose modules_to_save has the head is merged and saved", _head_apart),
    "trained-rms-norms": _C("RMSNorm weights are trained", lambda run, _: _at_most(not run.folder.adapter)),
    # TRL and PEFT.
    "adapter": _C("an adapter is trained", lambda run, _: bool(run.folder.adapter)),
    "adapter-without-task": _C(
        "the adapter has no task_type",
        lambda run, _: bool(run.folder.adapter) and not run.folder.adapter.get("task_type"),
    ),
    "trained-adapter": _C("the adapter was trained before"),
    "dpo": _C("the trainer is DPOTrainer", _trainer("DPO")),
    "preference-trainer": _C("the trainer is DPOTrainer or its like", _trainer("DPO", "CPO", "KTO", "ORPO", "GRPO")),
    "precomputed-reference": _C("precompute_ref_log_probs is on", _uses("precompute_ref_log_probs")),
}
