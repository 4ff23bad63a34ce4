"""Three steps of DistilBERT with two accumulation steps, unpatched and with compatfix. Downloads 270 MB.

Run it on several releases of transformers: the first line changes with them, and the other two do not.
"""

import tempfile

import torch
import transformers

import compatfix

MODEL = "distilbert/distilbert-base-uncased"
REVIEWS = {
    "A joy from start to end.": 1,
    "I left after an hour.": 0,
    "Warm, funny and wise.": 1,
    "Dull and far too long.": 0,
}
BATCH = transformers.AutoTokenizer.from_pretrained(MODEL)(list(REVIEWS), padding=True, return_tensors="pt")
BATCH = {**{name: BATCH[name] for name in ("input_ids", "attention_mask")}, "labels": torch.tensor([*REVIEWS.values()])}
STEPS, RATE = 3, 0.05


def load() -> torch.nn.Module:
    still = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, **still)
    torch.manual_seed(0)  # releases initialize a new head in different ways
    model.pre_classifier.reset_parameters()
    model.classifier.reset_parameters()
    return model


def with_trainer() -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": STEPS}
        sgd = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
        quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
        rows = [{name: values[row] for name, values in BATCH.items()} for row in range(len(REVIEWS))]
        arguments = transformers.TrainingArguments(folder, **sizes, **sgd, **quiet)
        trainer = transformers.Trainer(model=load(), args=arguments, train_dataset=rows)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def with_plain_pytorch() -> list[float]:
    model, losses = load(), []
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(STEPS):
        loss = model(**BATCH).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> dict[str, list[float]]:
    transformers.logging.set_verbosity_error()
    losses = {f"transformers {transformers.__version__}": with_trainer()}
    compatfix.apply()
    losses.update({"with compatfix": with_trainer(), "plain PyTorch": with_plain_pytorch()})
    for name, values in losses.items():
        print(f"{name:20}", *(f"{value:.3f}" for value in values))
    return losses


if __name__ == "__main__":
    main()
