"""A compiled fine-tune of a small pretrained Llama-family model, with gradient accumulation. Downloads 270 MB.

Without compatfix, transformers 4.46.0 with torch 2.5 crashes in torch.compile, and 4.46.3 logs too small a loss.
To see that, run it with COMPATFIX_DISABLE=1.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import compatfix

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The ferry leaves at seven, and in winter it is still dark. The crew stack the bicycles by the rail, take the "
    "tickets, and put the kettle on before the engine is warm. By the time the island shows, everyone who wanted tea "
    "has had it, and the post has been sorted into three canvas bags."
)


def main() -> tuple[float, list[float]]:
    compatfix.apply()
    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids[0, :56].view(4, 14)
    model = AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False).float()
    with torch.no_grad():
        plain = torch.nn.functional.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).item()

    arguments = TrainingArguments(
        "fine-tuned",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=3,
        learning_rate=1e-4,
        torch_compile=True,
        torch_compile_backend="eager",  # "inductor" is faster, and needs a C++ compiler
        remove_unused_columns=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    trainer = Trainer(model=model, args=arguments, train_dataset=[{"input_ids": row, "labels": row} for row in ids])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"first loss: {losses[0]:.4f} from Trainer, {plain:.4f} from plain PyTorch")
    return plain, losses


if __name__ == "__main__":
    main()
