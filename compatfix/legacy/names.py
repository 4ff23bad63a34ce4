"""The modules, importable names and class members that have vanished, and what becomes of each."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

from compatfix.core.versions import Span, release

MOVED, RESTORED, GONE = "moved", "restored", "gone"


class Name(NamedTuple):
    """`old` is `module`, `module:name` or `module:Class.member`, and `since` the first release without it.

    `target` is what stands for it, in the same spelling. `instead` is what to write today. A name that moved and later
    went has a row for each.
    """

    old: str
    since: str
    fate: str
    target: str
    instead: str

    @property
    def package(self) -> str:
        """The package that had it."""
        return self.old.partition(":")[0].partition(".")[0]


def _paths(modules: str, names: str) -> Iterator[tuple[str, str]]:
    for module in modules.split():
        yield from ((f"{module}:{name}", name) for name in names.split()) if names else [(module, "")]


def _moved(modules: str, names: str, since: str, to: str) -> Iterator[Name]:
    """`to` is a module that has the same names, or `module:name` for one that was renamed."""
    for old, name in _paths(modules, names):
        target = f"{to}:{name}" if name and ":" not in to else to
        yield Name(old, since, MOVED, target, target.replace(":", "."))


def _restored(modules: str, names: str, since: str, file: str, instead: str) -> Iterator[Name]:
    """`file` is in `legacy.restored`, with `:name` where that differs. A module needs none: it holds its own rows."""
    for old, name in _paths(modules, names):
        target = file if ":" in file else f"{file}:{name.rpartition('.')[2]}"
        yield Name(old, since, RESTORED, f"compatfix.legacy.restored.{target}" if name else "", instead)


def _gone(modules: str, names: str, since: str, instead: str) -> Iterator[Name]:
    return (Name(old, since, GONE, "", instead) for old, _ in _paths(modules, names))


_TOP, _UTILS, _TRAINER = "transformers", "transformers.utils", "transformers.trainer"
_MODELING, _TORCH, _FILES = "transformers.modeling_utils", "transformers.pytorch_utils", "transformers.file_utils"
_IMPORTS, _AUTO = "transformers.utils.import_utils", "transformers.models.auto.modeling_auto"
_LLAMA, _HELPERS = "transformers.models.llama.modeling_llama", "transformers.trainer_pt_utils"
_TOKENIZER = "transformers.tokenization_utils_base"
_TRANSFORMERS = (
    *_restored(
        f"{_TOP} transformers.optimization",
        "AdamW",
        "4.50.0",
        "optimizer",
        "torch.optim.AdamW(eps=1e-6, weight_decay=0.0)",
    ),
    *_restored(_UTILS, "send_example_telemetry", "4.57.0", "helpers", "no call at all"),
    *_restored(_TRAINER, "is_torch_tpu_available", "4.39.0", "helpers", "is_torch_xla_available"),
    *_restored(_TOP, "is_torch_tpu_available", "4.51.0", "helpers", "is_torch_xla_available"),
    *_restored(f"{_UTILS} {_IMPORTS}", "is_torch_tpu_available", "4.51.0", "helpers", "is_torch_xla_available"),
    *_restored(_TOP, "top_k_top_p_filtering", "4.39.0", "helpers", "TopKLogitsWarper and TopPLogitsWarper"),
    *_restored(f"{_TOP} {_UTILS} {_FILES}", "is_tf_available is_flax_available", "5.0.0", "helpers:never", "False"),
    *_restored(f"{_TOP} {_UTILS}", "is_safetensors_available", "5.0.0", "helpers:always", "True"),
    *_restored(_TRAINER, "is_safetensors_available", "4.57.0", "helpers:always", "True"),
    *_restored(f"{_UTILS} {_IMPORTS}", "is_torch_fx_available", "5.0.0", "helpers:always", "True"),
    *_restored(f"{_UTILS} {_IMPORTS}", "is_torch_sdpa_available", "5.0.0", "helpers:always", "True"),
    *_moved(_TRAINER, "is_apex_available", "4.53.0", _UTILS),
    *_restored(f"{_TRAINER} transformers.trainer_utils", "ShardedDDPOption", "4.36.0", "helpers", "FSDP"),
    *_restored(_TRAINER, "Trainer.sharded_ddp", "4.36.0", "members:NOT_SHARDED", "FSDP"),
    *_restored(_MODELING, "dtype_byte_size", "4.51.0", "helpers", "dtype.itemsize"),
    *_restored(_MODELING, "get_parameter_device get_parameter_dtype", "5.0.0", "helpers", "model.device, model.dtype"),
    *_restored(_MODELING, "find_pruneable_heads_and_indices", "4.56.0", "helpers", "your own copy of it"),
    *_restored(_TORCH, "find_pruneable_heads_and_indices", "5.0.0", "helpers", "your own copy of it"),
    *_restored(_TOP, "TextDataset LineByLineTextDataset", "5.0.0", "text", "the datasets library"),
    *_restored(
        _TOKENIZER,
        "PreTrainedTokenizerBase.encode_plus PreTrainedTokenizerBase.batch_encode_plus",
        "5.0.0",
        "members",
        "tokenizer(...)",
    ),
    *_restored(_TOKENIZER, "PreTrainedTokenizerBase.as_target_tokenizer", "5.0.0", "members", "text_target="),
    *_moved("transformers.deepspeed", "", "4.46.0", "transformers.integrations.deepspeed"),
    *_moved("transformers.generation_utils", "", "4.40.0", "transformers.generation.utils"),
    *_restored(_TRAINER, "ALL_LAYERNORM_LAYERS", "4.53.0", "layers", "Trainer.get_decay_parameter_names"),
    *_moved(_TRAINER, "Adafactor", "5.2.0", "transformers.optimization"),
    *_moved(_TRAINER, "IntervalStrategy", "4.47.0", "transformers.trainer_utils"),
    *_moved(_TRAINER, "AcceleratorConfig", "4.39.0", _HELPERS),
    *_moved(_TRAINER, "nested_concat nested_numpify", "5.0.0", _HELPERS),
    *_moved(_TRAINER, "distributed_concat", "5.2.0", _HELPERS),
    *_moved(_TRAINER, "DistributedLengthGroupedSampler nested_truncate", "4.31.0", _HELPERS),
    *_moved(_TRAINER, "is_bitsandbytes_available", "5.2.0", _UTILS),
    *_moved("transformers.trainer_utils", "EvaluationStrategy", "5.0.0", "transformers.trainer_utils:IntervalStrategy"),
    *_moved(_MODELING, "Conv1D apply_chunking_to_forward prune_linear_layer", "4.56.0", _TORCH),
    *_moved(_MODELING, "GenerationMixin", "4.52.0", "transformers.generation"),
    *_moved(_MODELING, "ModelOutput", "4.53.0", _UTILS),
    *_moved(_MODELING, "PretrainedConfig", "5.0.0", _TOP),
    *_moved(_MODELING, "load_sharded_checkpoint", "5.0.0", "transformers.trainer_utils"),
    *_moved(_MODELING, "no_init_weights", "5.0.0", "transformers.initialization"),
    *_moved(f"{_UTILS} {_FILES}", "get_full_repo_name", "5.0.0", "huggingface_hub"),
    *_moved(_UTILS, "is_offline_mode", "5.0.0", "huggingface_hub"),
    *_moved(f"{_UTILS} {_FILES}", "cached_property", "4.57.0", "functools"),
    *_moved(f"{_TOP} {_UTILS} {_FILES}", "TRANSFORMERS_CACHE", "5.0.0", "huggingface_hub.constants:HF_HUB_CACHE"),
    *_moved(_UTILS, "is_flash_attn_available", "4.39.0", f"{_UTILS}:is_flash_attn_2_available"),
    *_moved(_UTILS, "is_torch_bf16_available", "5.0.0", f"{_UTILS}:is_torch_bf16_gpu_available"),
    *_moved(_TOP, "LogitsWarper", "4.49.0", f"{_TOP}:LogitsProcessor"),
    *_moved(f"{_TOP} {_AUTO}", "AutoModelForVision2Seq", "5.0.0", f"{_TOP}:AutoModelForImageTextToText"),
    *_moved(
        _AUTO, "MODEL_FOR_VISION_2_SEQ_MAPPING_NAMES", "5.0.0", f"{_AUTO}:MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"
    ),
    *_moved(_TOP, "BloomTokenizerFast", "5.0.0", f"{_TOP}:PreTrainedTokenizerFast"),
    *_restored(
        f"{_TOP} {_AUTO}",
        "AutoModelWithLMHead",
        "5.0.0",
        "auto",
        "AutoModelForCausalLM (GPT-2), AutoModelForMaskedLM (BERT) or AutoModelForSeq2SeqLM (T5)",
    ),
    *_gone(
        _TOP, "Conversation ConversationalPipeline", "4.42.0", "a list of messages and the text-generation pipeline"
    ),
    *_gone(_TOP, "load_tool", "4.52.0", "the smolagents package"),
    *_gone(_TOP, "BeamSearchScorer", "4.57.0", "generate(num_beams=...)"),
    *_gone(_TOP, "HybridCache SinkCache SlidingWindowCache", "5.0.0", "DynamicCache or StaticCache"),
    *_gone(_TOP, "AdamWeightDecay KerasMetricCallback create_optimizer", "5.0.0", "PyTorch in place of TensorFlow"),
    *_gone(_TOP, "DataCollatorForWholeWordMask", "5.20.0", "DataCollatorForLanguageModeling(whole_word_mask=True)"),
    *_gone(_TOP, "GlueDataset InputExample InputFeatures SquadDataset", "5.20.0", "the datasets library"),
    *_gone(_MODELING, "shard_checkpoint", "4.47.0", "huggingface_hub.split_torch_state_dict_into_shards"),
    *_gone(_LLAMA, "LlamaFlashAttention2 LlamaSdpaAttention", "4.48.0", "from_pretrained(attn_implementation=...)"),
    *_gone(_LLAMA, "LlamaLinearScalingRotaryEmbedding", "4.48.0", "LlamaRotaryEmbedding, set up by the config"),
)


def _of(owner: str, members: str) -> str:
    return " ".join(f"{owner}.{member}" for member in members.split())


def _models(names: str) -> str:
    return " ".join(f"transformers.models.{name}.modeling_{name}" for name in names.split())


_CACHES, _GENERATION, _ONNX = "transformers.cache_utils", "transformers.generation.utils", "transformers.onnx"
_SQUAD = "transformers.data.processors.squad"
_PARALLEL, _SLOW = "transformers.utils.model_parallel_utils", "transformers.tokenization_utils"
_MASKING, _NO_EXPORT = "the functions of transformers.masking_utils", "the classes of the optimum package"
_model, _tokenizer = partial(_of, "PreTrainedModel"), partial(_of, "PreTrainedTokenizerBase")
_EXTENDED = "get_extended_attention_mask invert_attention_mask create_extended_attention_mask_for_decoder"
_OUTPUTS = {
    f"{search}{kind}Output": f"Generate{'Beam' * search.startswith('Beam')}{kind}Output"
    for search in ("GreedySearch", "Sample", "BeamSearch", "BeamSample")
    for kind in ("DecoderOnly", "EncoderDecoder")
}
# What the code of a model, a config or a tokenizer uses.
_MODEL_CODE = (
    *_restored(_MODELING, _model(_EXTENDED), "5.17.0", "masks", _MASKING),
    *_restored(_MODELING, _model("get_head_mask _convert_head_mask_to_5d"), "5.0.0", "masks", "no head mask"),
    *_restored(_MODELING, _model("_tie_or_clone_weights"), "5.0.0", "layers", "a dict as _tied_weights_keys"),
    *_restored(_models("bart clip opt"), "_expand_mask _make_causal_mask", "4.35.0", "masks", _MASKING),
    *_restored(_LLAMA, "_expand_mask _make_causal_mask", "4.38.0", "masks", _MASKING),
    *_restored(_models("bloom"), "_expand_mask", "4.35.0", "masks:bloom_expanded", _MASKING),
    *_restored(_models("bloom"), "_make_causal_mask", "4.35.0", "masks:bloom_causal", _MASKING),
    *_restored(_CACHES, "Cache.get_max_length", "4.49.0", "caches", "get_max_length() from 5.13, where no limit is -1"),
    *_restored(_CACHES, "Cache.get_max_cache_shape", "5.20.0", "caches", "get_max_length()"),
    *_restored(_CACHES, "Cache.get_usable_length", "4.54.0", "caches", "get_seq_length(layer_idx)"),
    *_restored(
        _CACHES, "Cache.seen_tokens DynamicCache._seen_tokens", "4.54.0", "caches:seen_tokens", "get_seq_length()"
    ),
    *_restored(_CACHES, _of("DynamicCache", "key_cache value_cache"), "4.56.0", "caches", "layers[i].keys and .values"),
    *_restored(_CACHES, "Cache.__getitem__", "5.0.0", "caches:layer", "layers[i]"),
    *_restored(_CACHES, "DynamicCache.from_legacy_cache", "5.0.0", "caches:from_pairs", "DynamicCache(tuples)"),
    *_restored(_CACHES, "EncoderDecoderCache.from_legacy_cache", "5.0.0", "caches:from_quadruples", "the constructor"),
    *_restored(
        _CACHES,
        "DynamicCache.to_legacy_cache EncoderDecoderCache.to_legacy_cache",
        "5.0.0",
        "caches",
        "the Cache itself",
    ),
    *_restored(
        _LLAMA, "LLAMA_INPUTS_DOCSTRING LLAMA_START_DOCSTRING _CONFIG_FOR_DOC", "4.52.0", "layers", "auto_docstring"
    ),
    *_restored(
        "transformers.modeling_rope_utils",
        "_compute_default_rope_parameters",
        "5.0.0",
        "layers:default_rope",
        "your own copy of it",
    ),
    *_restored(_UTILS, "LossKwargs", "4.54.0", "layers", "TransformersKwargs"),
    *_restored(_MODELING, "prune_conv1d_layer", "4.56.0", "layers", "your own copy of it"),
    *_restored(_TORCH, "prune_conv1d_layer", "5.0.0", "layers", "your own copy of it"),
    *_restored(_TORCH, "isin_mps_friendly", "5.1.0", "layers", "torch.isin"),
    *_restored(_PARALLEL, "", "5.0.0", "", "from_pretrained(device_map=...)"),
    *_restored(_PARALLEL, "assert_device_map get_device_map", "5.0.0", "layers", "from_pretrained(device_map=...)"),
    *_restored(f"{_ONNX} {_ONNX}.utils", "", "5.0.0", "", "the optimum package"),
    *_restored(
        _ONNX, "OnnxConfig OnnxConfigWithPast OnnxSeq2SeqConfigWithPast PatchingSpec", "5.0.0", "onnx", _NO_EXPORT
    ),
    *_restored(f"{_ONNX}.utils", "compute_effective_axis_dimension", "5.0.0", "onnx", "the optimum package"),
    *_restored(
        _TOKENIZER,
        _tokenizer("additional_special_tokens additional_special_tokens_ids"),
        "5.0.0",
        "members",
        "extra_special_tokens and extra_special_tokens_ids",
    ),
    *_restored(
        _TOKENIZER,
        _tokenizer("all_special_tokens_extended special_tokens_map_extended"),
        "5.0.0",
        "members",
        "all_special_tokens and special_tokens_map",
    ),
    *_moved(
        _SLOW,
        "BatchEncoding PaddingStrategy PreTrainedTokenizerBase TensorType TruncationStrategy",
        "5.0.0",
        _TOKENIZER,
    ),
    *_moved(_SLOW, "Trie _is_control _is_punctuation _is_whitespace", "5.0.0", "transformers.tokenization_python"),
    *_moved(
        _LLAMA, "add_start_docstrings add_start_docstrings_to_model_forward replace_return_docstrings", "4.52.0", _UTILS
    ),
    *_moved(_LLAMA, "CrossEntropyLoss", "4.46.0", "torch.nn"),
    *_moved(_LLAMA, "StaticCache", "4.52.0", _CACHES),
    *_moved(
        _LLAMA,
        "_prepare_4d_causal_attention_mask _prepare_4d_causal_attention_mask_for_sdpa",
        "4.38.0",
        "transformers.modeling_attn_mask_utils",
    ),
    *_moved(_MODELING, "get_activation", "4.53.0", "transformers.activations"),
    *_moved(_MODELING, "SequenceSummary", "4.53.0", "transformers.models.gpt2.modeling_gpt2:GPT2SequenceSummary"),
    *_moved("transformers.utils.generic", "OutputRecorder", "5.2.0", "transformers.utils.output_capturing"),
    *_moved(
        "transformers.generation transformers.generation.logits_process",
        "LogitsWarper",
        "4.49.0",
        f"{_TOP}:LogitsProcessor",
    ),
    *(
        row
        for old, new in _OUTPUTS.items()
        for row in _moved(f"transformers.generation {_GENERATION}", old, "5.0.0", f"{_GENERATION}:{new}")
    ),
    *_moved(_GENERATION, "GreedySearchOutput SampleOutput", "5.0.0", f"{_GENERATION}:GenerateNonBeamOutput"),
    *_moved(_GENERATION, "BeamSearchOutput", "5.0.0", f"{_GENERATION}:GenerateBeamOutput"),
    *_gone(_GENERATION, _of("GenerationMixin", "greedy_search sample beam_search"), "4.41.0", "generate()"),
    *_gone(_GENERATION, "GenerationMixin._validate_model_class", "4.52.0", "no call at all"),
    *_gone(_GENERATION, "GenerationMixin._prepare_encoder_decoder_kwargs_for_generation", "5.18.0", "generate()"),
    *_gone(
        _MODELING,
        _model("_autoset_attn_implementation _check_and_enable_sdpa _check_and_enable_flash_attn_2"),
        "4.54.0",
        "set_attn_implementation",
    ),
    *_gone(
        _MODELING,
        _model("prune_heads to_bettertransformer _tie_encoder_decoder_weights"),
        "5.0.0",
        "your own copy of it",
    ),
    *_gone(_MODELING, _model("floating_point_ops estimate_tokens"), "5.0.0", "Trainer.floating_point_ops"),
    *_gone(
        _TOKENIZER, _tokenizer("prepare_seq2seq_batch sanitize_special_tokens"), "5.0.0", "tokenizer(...), add_tokens"
    ),
    *_gone(_CACHES, "HybridCache SinkCache OffloadedCache", "5.0.0", "DynamicCache or StaticCache"),
    *_gone(_LLAMA, "LlamaDynamicNTKScalingRotaryEmbedding", "4.48.0", "LlamaRotaryEmbedding, set up by the config"),
    *_gone(_LLAMA, "LLAMA_ATTENTION_CLASSES", "4.48.0", "LlamaAttention"),
    *_gone(_LLAMA, "LlamaModel._prepare_decoder_attention_mask", "4.35.0", _MASKING),
    *_gone(_LLAMA, "LlamaModel._update_causal_mask", "4.53.0", _MASKING),
)

_PIPELINES, _BERT = f"{_TOP} transformers.pipelines", "transformers.models.bert.tokenization_bert"
_TEXT2TEXT, _ANSWERING = "transformers.pipelines.text2text_generation", "transformers.pipelines.question_answering"
_GENERATING = "SummarizationPipeline TranslationPipeline Text2TextGenerationPipeline"
_WITH_IMAGE_PROCESSORS = """
    Beit CLIP ChineseCLIP ConditionalDetr ConvNext DPT DeformableDetr DeiT Detr Donut Flava GLPN ImageGPT LayoutLMv2
    LayoutLMv3 Levit MaskFormer MobileNetV1 MobileNetV2 MobileViT OwlViT Perceiver PoolFormer Segformer ViT VideoMAE
    Vilt Yolos
"""
_FRAMING = "build_inputs_with_special_tokens create_token_type_ids_from_sequences prepare_for_model truncate_sequences"
# What libraries import. `python -m tools.vanished` ranks it.
_OF_LIBRARIES = (
    *_restored(f"{_TEXT2TEXT} transformers.pipelines.image_to_text", "", "5.0.0", "", "model.generate"),
    *_restored(f"{_PIPELINES} {_TEXT2TEXT}", _GENERATING, "5.0.0", "pipelines.generating", "model.generate"),
    *_restored(_TEXT2TEXT, "ReturnType", "5.0.0", "pipelines.generating", "model.generate"),
    *_restored(
        f"{_PIPELINES} transformers.pipelines.image_to_text",
        "ImageToTextPipeline",
        "5.0.0",
        "pipelines.captioning",
        "model.generate",
    ),
    *_restored(_ANSWERING, "", "5.3.0", "", "the model's start_logits and end_logits"),
    *_restored(
        f"{_PIPELINES} {_ANSWERING}",
        "QuestionAnsweringPipeline",
        "5.3.0",
        "pipelines.answering",
        "the model's start_logits and end_logits",
    ),
    *_restored("transformers.pipelines.base", "Pipeline.framework", "5.0.0", "helpers:PYTORCH", '"pt"'),
    *_restored(_TOKENIZER, _tokenizer(_FRAMING), "5.0.0", "framing", "tokenizer(text, text_pair)"),
    *_restored(
        _TOKENIZER, _tokenizer("prepare_seq2seq_batch"), "5.0.0", "members", "tokenizer(texts, text_target=...)"
    ),
    *_restored("transformers.training_args", "default_logdir", "5.0.0", "helpers", "a folder of your own"),
    *_restored(
        _UTILS,
        "FLAX_WEIGHTS_NAME TF2_WEIGHTS_NAME TF_WEIGHTS_NAME is_remote_url",
        "5.0.0",
        "helpers",
        "your own copy of it",
    ),
    *_restored(_UTILS, "is_torch_bf16_cpu_available", "5.0.0", "helpers:always", "True"),
    *_restored("transformers.data.datasets", "", "5.20.0", "", "the datasets library"),
    *_restored("transformers.data.datasets.language_modeling", "", "5.0.0", "", "the datasets library"),
    *_restored(
        "transformers.data.datasets.language_modeling",
        "TextDataset LineByLineTextDataset",
        "5.0.0",
        "text",
        "the datasets library",
    ),
    *_moved(_BERT, "BasicTokenizer WordpieceTokenizer whitespace_tokenize", "5.0.0", f"{_BERT}_legacy"),
    *_moved(_TOP, "MT5Tokenizer MT5TokenizerFast", "5.0.0", f"{_TOP}:T5Tokenizer"),
    *_moved(_models("xlm"), "SequenceSummary", "4.52.0", f"{_models('xlm')}:XLMSequenceSummary"),
    *_moved(_models("xlnet"), "SequenceSummary", "4.52.0", f"{_models('xlnet')}:XLNetSequenceSummary"),
    *(
        row
        for name in _WITH_IMAGE_PROCESSORS.split()
        for row in _moved(_TOP, f"{name}FeatureExtractor", "5.0.0", f"{_TOP}:{name}ImageProcessor")
    ),
    *_gone(_PIPELINES, "ImageToImagePipeline VisualQuestionAnsweringPipeline", "5.3.0", "the model and its processor"),
    *_gone(
        _TOP, "ConstrainedBeamSearchScorer DisjunctiveConstraint PhrasalConstraint", "5.0.0", "generate(num_beams=...)"
    ),
    *_restored(f"{_TOP} {_SQUAD}", "SquadExample SquadFeatures", "5.20.0", "squad", "the datasets library"),
    *_restored(
        _SQUAD,
        "squad_convert_example_to_features squad_convert_example_to_features_init",
        "5.20.0",
        "squad",
        "the tokenizer's return_overflowing_tokens",
    ),
    *_moved(_SQUAD, "whitespace_tokenize", "5.20.0", f"{_BERT}_legacy"),
    *_gone(
        f"{_TOP} {_SQUAD}",
        "squad_convert_examples_to_features SquadV1Processor SquadV2Processor",
        "5.20.0",
        "the datasets library",
    ),
    *_gone(_TOP, "TransfoXLConfig TransfoXLModel TransfoXLLMHeadModel TransfoXLTokenizer", "5.0.0", "another model"),
    *_gone("transformers.pipelines", "infer_framework_load_model", "5.0.0", "an AutoModel class"),
    *_gone(_UTILS, "download_url", "5.0.0", "huggingface_hub.hf_hub_download"),
    *_gone("transformers.utils.generic", "working_or_temp_dir", "5.0.0", "tempfile.TemporaryDirectory"),
    *_gone(_MODELING, "_load_state_dict_into_meta_model", "5.0.0", "load_state_dict(assign=True)"),
    *_gone(_ONNX, "FeaturesManager", "5.0.0", "the optimum package"),
    *_gone(f"{_ONNX}.utils", "get_preprocessor", "5.0.0", "AutoProcessor"),
    *_gone("transformers.agents", "", "4.52.0", "the smolagents package"),
    *_gone("transformers.convert_graph_to_onnx transformers.utils.fx", "", "5.0.0", "torch.export"),
    *_restored(f"transformers.data.processors {_SQUAD}", "", "5.20.0", "", "the datasets library"),
)
_ARCHITECTURE = r"transformers\.models\.\w+\.modeling_\w+:"
_EMPTY = "compatfix.legacy.restored.helpers:"
# Whole families, by the pattern of their paths.
FAMILIES = (
    Name(_ARCHITECTURE + r"(\w+_DOCSTRING|_\w+_FOR_DOC)", "4.52.0", RESTORED, f"{_EMPTY}NO_TEXT", "auto_docstring"),
    Name(_ARCHITECTURE + r"\w+_PRETRAINED_MODEL_ARCHIVE_LIST", "4.41.0", RESTORED, f"{_EMPTY}NO_MODELS", "no list"),
    Name(_ARCHITECTURE + r"\w+Sdpa(Self)?Attention", "5.0.0", GONE, "", "from_pretrained(attn_implementation=...)"),
    Name(r"transformers:(TF[A-Z]|Flax[A-Z])\w+", "5.0.0", GONE, "", "PyTorch's class"),
    Name(r"transformers(\.models\.\w+)?\.modeling_(tf|flax)_\w+", "5.0.0", GONE, "", "PyTorch's classes"),
    Name(r"transformers\.models\.deprecated\.[\w.]+", "5.0.0", GONE, "", "another model"),
)

_ACCELERATE = (
    *_moved(
        "accelerate.utils.dataclasses",
        "DistributedType.TPU",
        "1.0.0",
        "accelerate.utils.dataclasses:DistributedType.XLA",
    ),
    *_restored("accelerate.accelerator", "Accelerator.use_fp16", "1.0.0", "members", 'mixed_precision != "no"'),
    *_restored(
        "accelerate.utils", "is_tpu_available", "0.28.0", "helpers:is_torch_tpu_available", "is_torch_xla_available"
    ),
    *_gone("accelerate.utils", "shard_checkpoint", "1.0.0", "huggingface_hub.split_torch_state_dict_into_shards"),
    *_gone("accelerate.utils", "FP8RecipeKwargs", "1.16.0", "TERecipeKwargs or AORecipeKwargs"),
)

_PEFT = (
    *_moved(
        "peft peft.utils peft.utils.other",
        "prepare_model_for_int8_training",
        "0.10.0",
        "peft:prepare_model_for_kbit_training",
    ),
    *_moved("peft.utils", "PeftConfig PromptLearningConfig", "0.5.0", "peft"),
    *_moved("peft.mapping", "get_peft_model", "0.15.0", "peft"),
    *_gone("peft", "BoneConfig", "0.19.0", "MissConfig"),
)

_TRL, _TRL_UTILS, _CLI = "trl trl.trainer", "trl.trainer.utils", "trl.commands.cli_utils"
_OLD_PPO = 'GRPOTrainer or RLOOTrainer; the PPOTrainer with step() needs "trl<0.12"'
# The trainers that went to `trl.experimental` in 0.29.0, with the release that dropped them from there.
_EXPERIMENTAL = {
    "ORPO": ("orpo", ""),
    "CPO": ("cpo", ""),
    "GKD": ("gkd", ""),
    "OnlineDPO": ("online_dpo", "1.21.0"),
    "PPO": ("ppo", "1.13.0"),
    "BCO": ("bco", "1.14.0"),
    "XPO": ("xpo", "1.14.0"),
    "NashMD": ("nash_md", "1.14.0"),
    "PRM": ("prm", "1.14.0"),
}


def _experimental() -> Iterator[Name]:
    for method, (folder, dropped) in _EXPERIMENTAL.items():
        names, home = f"{method}Trainer {method}Config", f"trl.experimental.{folder}"
        yield from _moved(_TRL, names, "0.29.0", home)
        if dropped:
            yield from _gone(_TRL, names, dropped, _OLD_PPO if method == "PPO" else "DPOTrainer or KTOTrainer")
        else:
            yield from _moved(f"trl.trainer.{folder}_trainer trl.trainer.{folder}_config", "", "0.29.0", home)


_VALUE_HEADS = "AutoModelForCausalLMWithValueHead AutoModelForSeq2SeqLMWithValueHead PreTrainedModelWrapper"
_TRL_NAMES = (
    *_experimental(),
    *_moved("trl", _VALUE_HEADS, "0.29.0", "trl.experimental.ppo"),
    *_gone("trl", _VALUE_HEADS, "1.13.0", _OLD_PPO),
    *_restored(
        f"{_TRL} {_TRL_UTILS}",
        "DataCollatorForCompletionOnlyLM",
        "0.20.0",
        "collator",
        "a dataset with the columns prompt and completion, which SFTTrainer masks by itself",
    ),
    *_restored(f"trl.trainer {_TRL_UTILS}", "ConstantLengthDataset", "0.20.0", "text", "SFTConfig(packing=True)"),
    *_restored("trl trl.models trl.models.utils", "setup_chat_format", "0.26.0", "chat", "clone_chat_template"),
    *_restored(_TRL_UTILS, "SIMPLE_CHAT_TEMPLATE", "0.27.0", "chat", "a chat template of your own"),
    *_restored(f"{_TRL} {_TRL_UTILS}", "get_kbit_device_map", "1.8.0", "helpers", '{"": PartialState().process_index}'),
    *_restored(_TRL_UTILS, "pad_to_length", "0.29.0", "helpers", "torch.nn.functional.pad"),
    *_moved(f"trl.trainer {_TRL_UTILS}", "peft_module_casting_to_bf16", "0.27.0", "trl.experimental.utils"),
    *_moved(_TRL_UTILS, "DPODataCollatorWithPadding", "0.27.0", "trl.experimental.utils"),
    *_moved("trl", "set_seed", "0.14.0", "transformers"),
    *_restored("trl.core", "", "0.25.0", "", "the replacement of each name in it"),
    *_restored("trl.core", "LengthSampler", "0.25.0", "helpers", "numpy.random.choice"),
    *_moved("trl.core", "set_seed", "0.14.0", "transformers"),
    *_moved("trl trl.import_utils", "is_peft_available", "0.11.0", "transformers.utils"),
    *_moved("trl trl.import_utils", "is_wandb_available", "0.11.0", "transformers"),
    *_moved("trl trl.import_utils", "is_xpu_available is_npu_available", "0.11.0", "accelerate.utils"),
    *_restored(f"trl.commands {_CLI} trl.env_utils", "", "0.13.0", "", "trl.scripts"),
    *_restored("trl.env_utils", "strtobool", "0.13.0", "helpers", "accelerate.utils.str_to_bool"),
    *_moved(_CLI, "init_zero_verbose", "0.13.0", "trl"),
    *_restored(_CLI, "TrlParser", "0.13.0", "parser", "trl.TrlParser"),
    *_restored(f"trl {_CLI}", "SftScriptArguments DpoScriptArguments", "0.9.2", "scripts", "trl.ScriptArguments"),
    *_restored(f"trl {_CLI}", "SFTScriptArguments DPOScriptArguments", "0.13.0", "scripts", "trl.ScriptArguments"),
    *_restored(_CLI, "RewardScriptArguments", "0.13.0", "scripts", "trl.ScriptArguments"),
    *_gone(_TRL, "PPOv2Trainer PPOv2Config", "0.13.0", "GRPOTrainer or RLOOTrainer"),
    *_gone("trl", "TextEnvironment", "0.21.0", "GRPOTrainer(tools=...)"),
    *_gone(_TRL, "IterativeSFTTrainer", "0.24.0", "SFTTrainer"),
    *_gone(_TRL, "DDPOTrainer DDPOConfig AlignPropTrainer AlignPropConfig", "0.24.0", "another library for diffusion"),
    *_gone("trl", "HfPairwiseJudge OpenAIPairwiseJudge PairRMJudge", "0.29.0", "a reward function"),
)

NAMES = (*_TRANSFORMERS, *_MODEL_CODE, *_OF_LIBRARIES, *_ACCELERATE, *_PEFT, *_TRL_NAMES)


@cache
def _by_path() -> dict[str, list[Name]]:
    rows: dict[str, list[Name]] = {}
    for row in NAMES:
        rows.setdefault(row.old, []).append(row)
    return rows


def history(path: str) -> list[Name]:
    """The rows for a path, oldest first."""
    rows = _by_path().get(path) or [family._replace(old=path) for family in FAMILIES if re.fullmatch(family.old, path)]
    return sorted(rows, key=lambda row: release(row.since))


def in_force(path: str, version: str | None) -> Name | None:
    """The row that says what has become of a path by this release of its package, if it has vanished by then."""
    return next((row for row in reversed(history(path)) if Span(row.since).covers(version)), None)
