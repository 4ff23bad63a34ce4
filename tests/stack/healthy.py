"""Programs without any of the bugs. Each works in the current folder, and returns what it has computed."""

import sys
import tempfile
from functools import partial

import accelerate
import torch
import transformers

from compatfix.core.versions import Span, loaded_in
from compatfix.probes.checkpoints.resume_sharded_optimizer import lost
from compatfix.probes.kit import data, folders, models, ranks, training
from compatfix.probes.tokenizers.whisper_language import whisper_folder

ROWS = data.tokens(8)
BATCH = data.collate(ROWS[:2])


def values(model):
    return [tensor.tolist() for tensor in model.state_dict().values()]


def word_tokenizer(**tokens):
    core, _ = folders.byte_level_tokenizer()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="<unk>", **tokens)


def train_evaluate_and_resume():
    def made():
        strategy = "eval_strategy" if loaded_in("transformers", Span("4.41.0")) else "evaluation_strategy"
        options = {strategy: "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 4, "save_total_limit": 2}
        parts = {"eval_dataset": data.classes(8), "compute_metrics": lambda seen: {"sum": float(seen.label_ids.sum())}}
        parts["processing_class" if loaded_in("transformers", Span("4.46.0")) else "tokenizer"] = tokenizer
        model = models.bert("ForSequenceClassification", bos_token_id=None, eos_token_id=2)
        return training.trainer_for(model, data.classes(8), parts=parts, output_dir="run", max_steps=8, **options)

    tokenizer = word_tokenizer()
    (first := made()).train()
    first.save_model("model")
    (second := made()).train(training.without_rng_state("run/checkpoint-4"))
    return values(first.model), values(second.model), first.predict(data.classes(8)).predictions.tolist()


def train_a_causal_model():
    model = models.llama(tie_word_embeddings=True)
    model.gradient_checkpointing_enable()
    step = training.record(model, data.tokens(8, prompt=1), max_steps=1)[0]
    return step.gradient.tolist(), step.loss, values(model)


def loop_with_accelerate():
    accelerator, model = accelerate.Accelerator(cpu=True), models.Plain()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    loader = torch.utils.data.DataLoader(ROWS, batch_size=2, collate_fn=data.collate)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    for batch in accelerate.skip_first_batches(loader, 1):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return values(accelerator.unwrap_model(model))


def load_resize_generate_and_save():
    models.llama().save_pretrained("first")
    model = transformers.AutoModelForCausalLM.from_pretrained("first")
    model.resize_token_embeddings(data.WORDS + 2)
    model.save_pretrained("second")
    scheduler = transformers.get_scheduler("linear", torch.optim.SGD(model.parameters(), lr=0.1), 1, 4)
    tokens = model.generate(BATCH["input_ids"], max_new_tokens=3, use_cache=True)
    if loaded_in("transformers", Span("5.0.0")):
        model(BATCH["input_ids"], use_cache=True).past_key_values.crop(-1)
    return values(model), tokens.tolist(), model(**BATCH).loss.item(), scheduler.get_last_lr()


def compute_other_losses():
    spans = dict.fromkeys(("start_positions", "end_positions"), torch.tensor([1, 2]))
    picture = {"input_ids": torch.tensor([[4, 3, 5]]), "pixel_values": torch.ones(1, 3, 8, 8)}
    picture["attention_mask"] = torch.ones_like(picture["input_ids"])
    answering = models.llama("ForQuestionAnswering") if models.has_shared_losses() else None
    logits = models.llava()(**picture).logits if loaded_in("transformers", Span("4.46.1", "4.48.0")) else torch.ones(1)
    return answering and answering(BATCH["input_ids"], **spans).loss.item(), logits.tolist()


def save_and_load_a_whole_optimizer_under_fsdp():
    can_run = loaded_in("accelerate", Span("1.7.0"))
    return can_run and ranks.on_two_ranks(partial(lost, "1", tempfile.mkdtemp(), kind="FULL"))


def call_a_pipeline():
    tokenizer = word_tokenizer(model_input_names=["input_ids", "attention_mask"])
    generator = transformers.pipeline(
        "text-generation", model=models.llama(vocab_size=len(tokenizer)), tokenizer=tokenizer
    )
    whisper = transformers.WhisperTokenizerFast.from_pretrained(whisper_folder())
    return generator("hello", max_new_tokens=3), whisper.encode("hello")


def extend_the_context():
    scaling = {"rope_type": "yarn", "factor": 4.0}
    return loaded_in("transformers", Span("4.43.0")) and models.llama(rope_scaling=scaling)(**BATCH).loss.item()


def load_a_model_of_the_users():
    class Own(transformers.BertForMaskedLM):
        pass

    models.bert("ForMaskedLM").save_pretrained("bert")
    return values(model := Own.from_pretrained("bert")), model(**BATCH).loss.item()


def tokenize_and_collate():
    word_tokenizer().save_pretrained("tokenizer")
    tokenizer = transformers.AutoTokenizer.from_pretrained("tokenizer")
    rows = [tokenizer(text) for text in ("hello", "hello world")]
    batch = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)(rows)
    order = transformers.trainer_pt_utils.LengthGroupedSampler(1, rows)
    return batch["labels"].tolist(), tokenizer.decode(rows[1]["input_ids"]), len(tokenizer), list(order)


def define_a_python_tokenizer():
    class Letters(transformers.PreTrainedTokenizer):
        vocab_size = 26

        def get_vocab(self):
            return {chr(97 + number): number for number in range(26)}

        def _tokenize(self, text):
            return list(text)

        def _convert_token_to_id(self, token):
            return self.get_vocab()[token]

    return Letters().encode("abc")


def look_for_a_name_that_never_was():
    return [hasattr(sys.modules.get(package), "Unknown") for package in ("transformers", "accelerate", "peft", "trl")]


def train_and_merge_an_adapter():
    import peft

    models.llama().save_pretrained("base")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), config)
    training.trainer_for(model, data.tokens(8, prompt=1), max_steps=2).train()
    model.save_pretrained("adapter")
    loaded = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("base"), "adapter")
    loaded.add_weighted_adapter(["default"], [1.0], "copy", combination_type="cat")
    tokens = loaded.generate(input_ids=BATCH["input_ids"], max_new_tokens=2)
    return values(loaded.merge_and_unload()), tokens.tolist()


def prepare_with_trl():
    import datasets
    import trl

    from compatfix.probes.kit import preferences

    rows = datasets.Dataset.from_dict({"input_ids": [row["input_ids"].tolist() for row in ROWS]})
    arguments = training.arguments(cls=trl.SFTConfig, bf16=False)
    tuner = trl.SFTTrainer(models.llama(), args=arguments, train_dataset=rows, processing_class=preferences.tokenizer())
    batch = next(iter(preferences.trainer_for("DPO").get_train_dataloader()))
    rollouts = hasattr(trl, "GRPOTrainer") and preferences.rollouts(models.llama())
    return rollouts, list(tuner.train_dataset["input_ids"]), {name: tensor.tolist() for name, tensor in batch.items()}


PROGRAMS = {
    "transformers": [
        train_evaluate_and_resume,
        train_a_causal_model,
        loop_with_accelerate,
        load_resize_generate_and_save,
        load_a_model_of_the_users,
        compute_other_losses,
        call_a_pipeline,
        extend_the_context,
        save_and_load_a_whole_optimizer_under_fsdp,
        tokenize_and_collate,
        define_a_python_tokenizer,
        look_for_a_name_that_never_was,
    ],
    "peft": [train_and_merge_an_adapter],
    "trl": [prepare_with_trl],
}
