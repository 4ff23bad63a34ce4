"""Circumstances of the model, PEFT and TRL."""

from __future__ import annotations

from collections.abc import Callable

from compatfix.core.versions import Span
from compatfix.doctor.circumstances.answers import (
    BY_TOKEN,
    CAUSAL,
    CODE,
    LOG,
    Answer,
    Circumstance,
    at_most,
    configs,
    every,
    in_config,
    negated,
    resumed,
    uses,
)
from compatfix.doctor.folders import releases
from compatfix.doctor.folders.run import SavedRun
from compatfix.files.formats import ignored, modules
from compatfix.fixes.loss.labels_shifted_twice import MODELS as SHIFTED_TWICE
from compatfix.source.documents import strings, table

_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")


_T5 = ("t5", "mt5", "umt5", "longt5", "switch_transformers")


_T5_VOCABULARIES = (32128, 250112, 256384)


def _renamed(run: SavedRun, version: str) -> Answer:
    if run.folder.adapter or run.runs_on("FSDP", "DEEPSPEED"):
        return False
    if not run.folder.config:
        return None
    family = run.architecture.partition("For")[0]
    types = [kind for config in configs(run) for kind in strings(config.get("model_type"))]
    if not releases.renames(version, [run.architecture, f"{family}Model", *types]):
        # BERT's first checkpoints call the weights of a norm gamma and beta, and saving goes back to those names.
        return None if "bert" in types and Span("5.0.0").covers(version) else False
    kept = "".join(strings(run.history.state.get("best_model_checkpoint")))
    harmless = kept.endswith(f"-{run.history.step}") and not resumed(run, version)  # the last weights are the best
    return True if in_config(run, "vision_config", *_EXPERTS) and not harmless else None


def _own_model(run: SavedRun, _: str) -> Answer:
    if run.folder.config.get("auto_map"):
        return True
    if not run.architecture:
        return None
    family = run.architecture.removesuffix("Model")
    return not any(map(releases.is_upstream, (run.architecture, f"{family}ForMaskedLM", f"{family}ForCausalLM")))


def _is_t5(run: SavedRun) -> Answer:
    if run.folder.config:
        return run.folder.config.get("model_type") in _T5
    return at_most(run.is_a("ForConditionalGeneration"))


def _resized(run: SavedRun, _: str) -> Answer:
    return False if _is_t5(run) and run.folder.config.get("vocab_size") in _T5_VOCABULARIES else None


def _rope_changed(run: SavedRun, _: str) -> Answer:
    if not run.folder.config:
        return None
    ropes = [table(config, "rope_parameters") for config in configs(run)]
    lost = any(one.get("rope_type", "default") != "default" and one.get("rope_theta") in (None, 1e4) for one in ropes)
    return at_most(lost or bool(any(ropes) and in_config(run, "rope_theta")))


def _head_apart(run: SavedRun, _: str) -> Answer:
    saved = strings(run.folder.adapter.get("modules_to_save"))
    return at_most(any("lm_head" in name or "embed" in name for name in saved))


def _on_tied_layer(run: SavedRun, _: str) -> Answer:
    targets = run.folder.adapter.get("target_modules")
    ends = ("head", "emb", "wte", "shared", "proj_out", "decoder")
    return at_most(not isinstance(targets, list) or any(end in name for name in strings(targets) for end in ends))


def _token_dropped(run: SavedRun, _: str) -> Answer:
    return at_most(any(run.folder.config.get(f"{name}_token_id") is None for name in ("bos", "eos", "pad")))


def _generates(run: SavedRun, _: str) -> Answer:
    """Only Seq2SeqTrainingArguments have this option."""
    return at_most(run.option("predict_with_generate") is not None) if run.has_arguments else None


def _frozen_inputs(run: SavedRun, version: str) -> Answer:
    """An adapter without a head of its own would have crashed."""
    if Span("5.0.0").covers(version) and run.is_a(*BY_TOKEN, "ForSequenceClassification"):
        return False
    return at_most(not run.folder.adapter or bool(run.folder.adapter.get("modules_to_save")))


def _unlisted_decoder(run: SavedRun, version: str) -> Answer:
    if in_config(run, "is_encoder_decoder") or run.is_a(*CAUSAL, "ForConditionalGeneration") is False:
        return at_most(every([_own_model(run, version), negated(in_config(run, "is_encoder_decoder"))]))
    if run.is_a(*CAUSAL):
        return _own_model(run, version) if run.architecture else False
    return True if run.architecture.startswith("Llava") else None


def _shifts_twice(run: SavedRun, version: str) -> Answer:
    if not run.architecture:
        return at_most(not run.endings)
    span = SHIFTED_TWICE.get(run.architecture)
    return span.covers(version) if span else False


def _trainer(*names: str) -> Callable[[SavedRun, str], Answer]:
    return lambda run, _: None if run.trainer is None else run.trainer in names


def _half_precision(run: SavedRun, _: str) -> Answer:
    """The folder shows the dtype of what was trained, and not whether the script named it."""
    saved = run.folder.config.get("dtype") or run.folder.config.get("torch_dtype")
    is_from_4 = str(run.folder.config.get("transformers_version")).startswith("4.")  # a fine-tune named its dtype then
    return at_most(not run.folder.adapter and saved != "float32" and not is_from_4)


def _generation_steps(run: SavedRun, _: str) -> Answer:
    return run.option("steps_per_generation") not in (None, run.accumulation) if run.has_arguments else None


def _renamed_layers(run: SavedRun, _: str) -> Answer:
    return bool(modules.rules_for(run.architecture, run.folder.config.get("model_type")))


def _has_yarn(run: SavedRun) -> bool:
    return any("yarn" in table(config, "rope_scaling").values() for config in configs(run))


_C = Circumstance
CIRCUMSTANCES = {
    "causal-model": _C("the model is a causal language model", lambda run, _: run.is_a(*CAUSAL)),
    "composite-model": _C(
        "the model is an encoder-decoder made of two models", lambda run, _: run.is_a("EncoderDecoderModel")
    ),
    "multimodal-gemma3": _C("the model is Gemma 3", lambda run, _: run.is_a("Gemma3ForConditionalGeneration")),
    "no-task-in-name": _C("the model's class has no task in its name", lambda run, _: run.is_a("LMHeadModel")),
    "unlisted-decoder": _C("the decoder is not in the causal-LM list", _unlisted_decoder, CODE),
    "shifts-twice": _C("the model is TrOCR, Donut, Git or another of those listed", _shifts_twice),
    "renamed-weights": _C("the checkpoint's keys differ from the model's parameter names", _renamed, LOG),
    "own-layer-types": _C(
        "the model has layer types of its own", lambda run, _: at_most(in_config(run, "layer_types")), CODE
    ),
    "own-model": _C("the model's code is your own or remote", _own_model),
    "half-precision-weights": _C("the model was loaded in half precision without a dtype", _half_precision),
    "served-on-earlier": _C(
        "the saved files are loaded by an earlier release", look="`compatfix doctor FOLDER -r FILE`"
    ),
    "saved-by-later": _C("a file that another release saved was loaded"),
    "other-keys": _C("weights were loaded whose keys do not match the model", look=LOG),
    "misread-model": _C(
        "the model is Olmo 3 or BigBirdPegasus",
        lambda run, _: at_most(run.folder.config.get("model_type") in (None, "olmo3", "bigbird_pegasus")),
    ),
    "text-without-image": _C(
        "LLaVA gets text without an image",
        lambda run, _: at_most("llava" in str(run.folder.config.get("model_type", "llava"))),
    ),
    "own-buffers": _C("it registers a buffer with persistent=False", look=CODE),
    "own-parameters": _C("it adds a parameter that _init_weights does not set", look=CODE),
    "own-init": _C("its _init_weights works in place", look=CODE),
    "zeroed-padding": _C(
        "the loaded model's padding token had a trained embedding",
        lambda run, _: at_most(run.folder.config.get("model_type") in ("funnel", "blt", "chinese_clip", "kosmos-2")),
        "the model that the run started from",
    ),
    "own-head": _C("the model is flan-t5, mT5 or a similar one", lambda run, _: _is_t5(run)),
    "resized": _C("resize_token_embeddings is called", _resized),
    "rope-changed": _C("rope_scaling or rope_theta is set on a loaded config", _rope_changed),
    "frozen-inputs": _C("the embeddings are frozen and pass on no gradient", _frozen_inputs, LOG),
    "head-trained-apart": _C("an adapter whose modules_to_save has the head is merged and saved", _head_apart),
    "trained-rms-norms": _C("RMSNorm weights are trained", lambda run, _: at_most(not run.folder.adapter)),
    "adapter": _C("an adapter is trained", lambda run, _: bool(run.folder.adapter)),
    "adapter-without-task": _C(
        "the adapter has no task_type",
        lambda run, _: bool(run.folder.adapter) and not run.folder.adapter.get("task_type"),
    ),
    "base-changed": _C("a tensor outside the adapter is trained, randomly initialized or merged into"),
    "tied-layer-merged": _C("an adapter on a tied head or embeddings is merged", _on_tied_layer),
    "compiled-by-hand": _C("the script calls torch.compile on the model or its layers"),
    "tokenizer-lacks-token": _C("the tokenizer lacks a special token of the config", _token_dropped, LOG),
    "seq2seq-trainer": _C("the trainer is Seq2SeqTrainer", _generates),
    "trained-adapter": _C("the adapter was trained before"),
    "dpo": _C("the trainer is DPOTrainer", _trainer("DPO")),
    "preference-trainer": _C(
        "the trainer is DPOTrainer or a similar one", _trainer("DPO", "CPO", "KTO", "ORPO", "GRPO")
    ),
    "grpo": _C("the trainer is GRPOTrainer", _trainer("GRPO")),
    "generation-steps": _C("steps_per_generation differs from gradient_accumulation_steps", _generation_steps),
    "checkpointing": _C("gradient_checkpointing is on", uses("gradient_checkpointing")),
    "several-stop-tokens": _C("the model has several stop tokens", look="generation_config.json"),
    "after-training": _C("the trained model is used so", lambda run, _: False),  # it leaves the run as it is
    "renamed-layers": _C("transformers 5 has renamed the model's layers", _renamed_layers),
    "ignored-setting": _C(
        "the config has a setting that transformers 5 ignores",
        lambda run, _: bool(ignored.settings_in(run.folder.config)),
    ),
    "yarn": _C("the config has YaRN", lambda run, _: at_most(_has_yarn(run))),
    "no-vocabulary": _C(
        "the tokenizer has no vocabulary", lambda run, _: at_most(run.folder.tokenizer.get("vocab_file") is not None)
    ),
    "whisper": _C("the model is Whisper", lambda run, _: at_most(run.architecture.startswith("Whisper"))),
    "precomputed-reference": _C("precompute_ref_log_probs is on", uses("precompute_ref_log_probs")),
}
