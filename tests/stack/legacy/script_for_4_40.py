"""A fine-tune as one wrote it for transformers 4.40. It knows nothing of compatfix."""

import tempfile
import zlib

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)


class WeightedTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = torch.nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 5.0]))(outputs.logits, labels)
        return (loss, outputs) if return_outputs else loss

    def _get_train_sampler(self):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def main():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=20, num_labels=3, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes)
    model = BertForSequenceClassification(config)
    for name, weight in model.named_parameters():  # releases initialise in different orders
        weight.data = torch.randn(weight.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))) / 3
    words = Tokenizer(WordLevel({str(number): number for number in range(20)}, unk_token="1"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0")
    rows = [{"input_ids": [2 + (i * j) % 17 for j in range(1, 4 + i % 5)], "label": i % 3} for i in range(32)]
    arguments = TrainingArguments(
        tempfile.mkdtemp(),
        overwrite_output_dir=True,
        evaluation_strategy="epoch",
        warmup_ratio=0.25,
        no_cuda=True,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=4,
        num_train_epochs=2,
        learning_rate=0.01,
        logging_steps=1,
        report_to=[],
    )
    trainer = WeightedTrainer(model=model, args=arguments, train_dataset=rows, eval_dataset=rows, tokenizer=tokenizer)
    trainer.train()
    return [entry.get("loss", entry.get("eval_loss")) for entry in trainer.state.log_history[:-1]]
