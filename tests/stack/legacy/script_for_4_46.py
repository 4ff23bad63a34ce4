"""Code for `migrate` to rewrite. It prints its results, which on transformers 4.46.0 are in the file beside it."""

import json
import tempfile

import torch
from transformers import (
    AdamW,
    AutoModelForCausalLM,
    AutoTokenizer,
    CLIPConfig,
    CLIPModel,
    LlamaConfig,
    LlamaForCausalLM,
    SiglipConfig,
    SiglipModel,
    Trainer,
    TrainingArguments,
    pipeline,
)

LAYERS = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
PARTS = {"text_config": LAYERS, "vision_config": {**LAYERS, "image_size": 8, "patch_size": 4}}
IDS = torch.tensor([[4, 5, 6, 7]])
results, folder = {}, tempfile.mkdtemp()


def fill(module):
    for weight in module.parameters():
        weight.data = torch.randn(weight.shape, generator=torch.Generator().manual_seed(weight.numel())) / 2


clip, siglip = CLIPModel(CLIPConfig(projection_dim=3, **PARTS)), SiglipModel(SiglipConfig(**PARTS))
fill(clip)
fill(siglip)
results["clip"] = clip.get_image_features(torch.ones(1, 3, 8, 8))[0].tolist(), clip.get_text_features(IDS).tolist()
results["siglip"] = siglip.get_image_features(torch.ones(1, 3, 8, 8)).tolist(), siglip.get_text_features(IDS).tolist()

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased", use_auth_token=False)
tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
results["chat"] = tokenizer.apply_chat_template([{"role": "user", "content": "a cold and quiet river"}])
results["one"] = tokenizer.encode_plus("a cold river", "ice", max_length=9, pad_to_max_length=True)["input_ids"]
results["pairs"] = tokenizer.batch_encode_plus(["a river", "ice"], padding=True)["input_ids"]

classify = pipeline(
    "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", return_all_scores=True
)
results["scores"] = {entry["label"]: entry["score"] for entry in classify(["A day."])[0]}

stored = LlamaForCausalLM(LlamaConfig(vocab_size=9, **LAYERS))
fill(stored)
stored.bfloat16().save_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder, resume_download=True)
results["logits"] = model(IDS).logits[0, -1].tolist()

optimizer = AdamW(model.parameters(), lr=0.05)
for _ in range(3):
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
results["unused row"] = model.get_input_embeddings().weight[0].tolist()  # which only a weight decay would move

model = AutoModelForCausalLM.from_pretrained(folder)
arguments = TrainingArguments(
    folder,
    overwrite_output_dir=True,
    evaluation_strategy="steps",
    eval_steps=2,
    no_cuda=True,
    warmup_ratio=0.5,
    max_steps=4,
    learning_rate=0.05,
    report_to=[],
    disable_tqdm=True,
)
rows = [{"input_ids": IDS[0], "labels": IDS[0]}] * 8
trainer = Trainer(
    model,
    arguments,
    train_dataset=rows,
    eval_dataset=rows,
    tokenizer=tokenizer,
    data_collator=lambda some: {name: torch.stack([row[name] for row in some]) for name in some[0]},
)
trainer.train()
results["losses"] = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
results["tokenizer"] = len(trainer.tokenizer)
print(json.dumps(results))
