"""Names of 2023, which transformers has since removed."""

from transformers import AdamW, TrainingArguments

arguments = TrainingArguments("out", evaluation_strategy="no", use_cpu=True)
print(AdamW.__name__, "and evaluation_strategy work")
