"""Real TRL and PEFT."""

import copy
import importlib
import inspect
from functools import partial

import pytest
import torch

import compatfix
from compatfix.probes.kit import data, models, training

pytestmark = pytest.mark.on(trl=())
REWARD = pytest.param("Reward", marks=pytest.mark.on(trl=("0.12.0",)))  # from where it takes text
BCO = pytest.param("BCO", marks=pytest.mark.on(trl=(None, "1.0.0"), scikit_learn=()))


def unpaired_trainer(method, model, **options):
    """KTO or BCO on rows that are each good or bad, or the reward trainer on pairs without a prompt."""
    import datasets
    import trl

    from compatfix.probes.kit import preferences

    home = trl if hasattr(trl, f"{method}Trainer") else importlib.import_module(f"trl.experimental.{method.lower()}")
    cls, config, tokenizer = (
        getattr(home, f"{method}Trainer"),
        getattr(home, f"{method}Config"),
        preferences.tokenizer(),
    )
    takes = inspect.signature(cls.__init__).parameters
    parts = {"processing_class" if "processing_class" in takes else "tokenizer": tokenizer}
    table = [{"prompt": f"t{4 + n}", "completion": f" t{20 + n} t9", "label": n % 3 > 0} for n in range(8)]
    if method == "Reward":
        table = [{"chosen": row["prompt"] + row["completion"], "rejected": row["prompt"] + " t7 t8"} for row in table]
    else:
        parts["ref_model"] = copy.deepcopy(model)
    wishes = {"bf16": False, "gradient_checkpointing": False, "max_length": 24, "max_prompt_length": 8}
    known = {name: value for name, value in wishes.items() if name in config.__dataclass_fields__}
    arguments = training.arguments(cls=config, **known, **options)
    return cls(model=model, args=arguments, train_dataset=datasets.Dataset.from_list(table), **parts)


def first_step(method, batch, model):
    from compatfix.probes.kit import preferences

    options = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 8 // batch, "max_steps": 1}
    before = torch.cat([one.detach().flatten() for one in model.parameters()])
    make = unpaired_trainer if method in ("KTO", "BCO", "Reward") else preferences.trainer_for
    loss = make(method, model, optim="sgd", learning_rate=1.0, **options).train().training_loss
    return loss, before - torch.cat([one.detach().flatten() for one in model.parameters()])


@pytest.mark.parametrize("method", ["SFT", "DPO", "CPO", "ORPO", "KTO", BCO, REWARD])
def test_four_micro_batches_equal_one_batch(method, said):
    compatfix.apply()
    make = partial(models.llama, "ForSequenceClassification", num_labels=1) if method == "Reward" else models.llama
    (wanted_loss, wanted), (loss, step) = (first_step(method, batch, make()) for batch in (8, 2))
    assert loss == pytest.approx(wanted_loss, rel=1e-4)
    assert (step - wanted).norm() < 1e-3 * wanted.norm()
    assert not said("cannot tell") and not compatfix.status().warnings


def test_check_works_on_sft():
    from compatfix.probes.kit import preferences

    compatfix.apply()
    verdict = compatfix.check(preferences.trainer_for("SFT", gradient_accumulation_steps=4))
    assert verdict.ok, verdict


@pytest.mark.on(trl=("0.17.0",))
def test_grpo_is_watched_in_silence_and_can_be_checked():
    import datasets
    import trl

    from compatfix.probes.kit import preferences

    compatfix.apply(strict=True)
    options = {"num_generations": 4, "max_completion_length": 6, "bf16": False, "gradient_checkpointing": False}
    arguments = training.arguments(cls=trl.GRPOConfig, gradient_accumulation_steps=4, max_steps=3, beta=0.0, **options)
    prompts = datasets.Dataset.from_list([{"prompt": f"t{4 + n} t9"} for n in range(8)])
    reward = lambda completions, **_: [float(sum(map(ord, one)) % 7) for one in completions]  # noqa: E731
    trainer = trl.GRPOTrainer(models.llama(), reward, arguments, prompts, processing_class=preferences.tokenizer())
    verdict = compatfix.check(trainer)
    assert verdict.outcome != "cannot tell" and verdict.gradient_factor == pytest.approx(1, rel=0.2), verdict
    trainer.train()


@pytest.mark.on(trl=("1.20.0",))
def test_a_trainer_that_generates_without_advantages_can_be_checked():
    import datasets
    import trl

    from compatfix.probes.kit import preferences

    compatfix.apply(strict=True)
    options = {"max_completion_length": 6, "bf16": False, "gradient_checkpointing": False}
    arguments = training.arguments(cls=trl.DistillationConfig, gradient_accumulation_steps=2, max_steps=1, **options)
    prompts = datasets.Dataset.from_list([{"prompt": f"t{4 + n} t9"} for n in range(8)])
    teacher, tokenizer = models.llama(initializer_range=0.5), preferences.tokenizer()
    trainer = trl.DistillationTrainer(models.llama(), teacher, arguments, prompts, processing_class=tokenizer)
    assert (verdict := compatfix.check(trainer)).ok, verdict


def with_peft(kind):
    import peft

    options = {"LoraConfig": {"r": 2, "init_lora_weights": False}}.get(kind, {"num_virtual_tokens": 3})
    return peft.get_peft_model(models.llama(), getattr(peft, kind)(task_type="CAUSAL_LM", **options))


@pytest.mark.parametrize("kind", ["LoraConfig", "PromptTuningConfig"])
def test_peft_counts_what_its_loss_scores(kind):
    compatfix.apply()
    rows = [{**row, "attention_mask": torch.ones(data.WIDTH)} for row in data.tokens(8, ragged=True)]
    own = lambda model, batch: model(**batch).loss  # noqa: E731
    assert training.against_one_batch(with_peft(kind), rows, own, gradient_accumulation_steps=4) is None


def test_adaloras_regulariser_weighs_the_same_with_and_without_accumulation():
    import peft

    def model():
        config = peft.AdaLoraConfig(task_type="CAUSAL_LM", total_step=10, target_modules=["q_proj", "v_proj"])
        return peft.get_peft_model(models.llama(), config)

    compatfix.apply()
    own = lambda model, batch: model(**batch).loss  # noqa: E731
    assert training.against_one_batch(model(), data.tokens(8, ragged=True), own, gradient_accumulation_steps=4) is None


def test_a_peft_checkpoint_resumes():
    compatfix.apply()
    runs = [
        training.trainer_for(with_peft("LoraConfig"), data.tokens(8), max_steps=2, save_strategy="steps", save_steps=1)
        for _ in range(2)
    ]
    runs[0].train()
    runs[1].train(f"{runs[0].args.output_dir}/checkpoint-1")
    assert all(torch.equal(*pair) for pair in zip(*(run.model.parameters() for run in runs)))


@pytest.mark.on(transformers=("5.15.0",))
def test_trls_configs_take_old_arguments():
    compatfix.apply()
    import trl

    made = training.arguments(cls=trl.SFTConfig, bf16=False, warmup_ratio=0.5, evaluation_strategy="epoch")
    assert (made.get_warmup_steps(10), made.eval_strategy) == (5, "epoch")


@pytest.mark.on(sentence_transformers=())
def test_sentence_transformers(tmp_path):
    import datasets
    import sentence_transformers as library
    from sentence_transformers.losses import CosineSimilarityLoss

    from compatfix.probes.kit import preferences

    compatfix.apply()
    models.bert("Model").save_pretrained(tmp_path)
    preferences.tokenizer().save_pretrained(tmp_path)
    table = {"one": [f"t{4 + n} t9" for n in range(8)], "other": ["t5 t6"] * 8, "score": [n / 8 for n in range(8)]}

    def loss(batch):
        model = library.SentenceTransformer(str(tmp_path), device="cpu")
        sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 8 // batch, "max_steps": 1}
        arguments = training.arguments(cls=library.SentenceTransformerTrainingArguments, **sizes)
        parts = {"train_dataset": datasets.Dataset.from_dict(table), "loss": CosineSimilarityLoss(model)}
        return library.SentenceTransformerTrainer(model=model, args=arguments, **parts).train().training_loss

    assert loss(2) == pytest.approx(loss(8), rel=1e-4)


@pytest.mark.on(transformers=("5.15.0",))
def test_trls_parser_takes_old_flags_and_keys(tmp_path):
    compatfix.apply()
    import trl

    (tmp_path / "old.yaml").write_text("warmup_ratio: 0.5\noverwrite_output_dir: true\nbf16: false")
    words = ["--config", str(tmp_path / "old.yaml"), "--no_cuda", "--evaluation_strategy", "epoch"]
    (made,) = trl.TrlParser([trl.SFTConfig]).parse_args_and_config(words)
    assert (made.warmup_steps, made.overwrite_output_dir, made.use_cpu, made.eval_strategy) == (
        0.5,
        True,
        True,
        "epoch",
    )


def test_a_scripts_own_classes_are_hashed_and_pickled_without_compatfix():
    import dataclasses

    import dill
    import transformers
    from datasets.fingerprint import Hasher

    compatfix.apply()

    @dataclasses.dataclass
    class Mine(transformers.TrainingArguments):
        width: int = 8

    made = training.arguments(cls=Mine, evaluation_strategy="no")
    assert Hasher.hash(Mine) == Hasher.hash(Mine)
    saved = dill.dumps(Mine, recurse=True)
    assert b"compatfix.core" not in saved and b"compatfix.fixes" not in saved
    assert training.arguments(cls=dill.loads(saved), width=made.width + 1).width == 9


@pytest.mark.on(sentence_transformers=("5.0.0",))
@pytest.mark.parametrize("kind", ["CrossEncoder", "SparseEncoder"])
def test_the_other_trainers_of_sentence_transformers(kind, tmp_path):
    import datasets
    import sentence_transformers as library

    from compatfix.probes.kit import preferences

    compatfix.apply(strict=True)
    crosses = kind == "CrossEncoder"
    losses = importlib.import_module(f"sentence_transformers.{'cross' if crosses else 'sparse'}_encoder.losses")
    models.bert("ForSequenceClassification" if crosses else "ForMaskedLM", num_labels=1).save_pretrained(tmp_path)
    preferences.tokenizer().save_pretrained(tmp_path)
    table = {"one": [f"t{4 + n} t9" for n in range(7)], "other": ["t5 t6"] * 7, "score": [n / 8 for n in range(7)]}

    def loss(batch):
        model = getattr(library, kind)(str(tmp_path), device="cpu")
        sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 8 // batch, "max_steps": 1}
        arguments = training.arguments(cls=getattr(library, f"{kind}TrainingArguments"), **sizes)
        if crosses:
            scores = losses.MSELoss(model)
        else:
            scores = losses.SpladeLoss(model, losses.SparseCosineSimilarityLoss(model), document_regularizer_weight=0.0)
        parts = {"train_dataset": datasets.Dataset.from_dict(table), "loss": scores}
        return getattr(library, f"{kind}Trainer")(model=model, args=arguments, **parts).train().training_loss

    assert loss(2) == pytest.approx(loss(8), rel=1e-4)
    assert "number of examples (it is a library's)" in compatfix.status().plan


def sft_on(rows, cls=None, **options):
    import datasets
    import trl

    from compatfix.probes.kit import preferences

    arguments = training.arguments(cls=trl.SFTConfig, bf16=False, max_steps=3, per_device_train_batch_size=4, **options)
    parts = {"processing_class": preferences.tokenizer(), "train_dataset": datasets.Dataset.from_list(rows)}
    return (cls or trl.SFTTrainer)(models.llama(), arguments, **parts)


def examples(end=(2,)):
    return [[*row["input_ids"][: 5 + number % 5].tolist(), *end] for number, row in enumerate(data.tokens(16))]


@pytest.mark.on(trl=("1.20.0",))
@pytest.mark.parametrize(
    ("rows", "options", "broken"),
    [
        ([{"input_ids": row} for row in examples()], {}, []),
        ([{"input_ids": row[:-1], "labels": row[1:]} for row in examples()], {}, ["labels-shifted"]),
        ([{"input_ids": row} for row in examples(())], {}, ["no-end-token"]),
        ([{"input_ids": row} for row in examples(())], {"padding_free": True, "max_length": None}, ["no-end-token"]),
    ],
    ids=["healthy", "shifted", "no end", "no end, flattened"],
)
def test_the_labels_are_checked_under_sfts_fused_head(rows, options, broken):
    compatfix.apply()
    trainer = sft_on(rows, **options)
    outcomes = {one.name: one.status for one in compatfix.check(trainer).checks}
    trainer.train()
    assert [one.partition(":")[0] for one in compatfix.status().warnings] == broken
    for name in ("labels-shifted", "no-end-token", "padding-scored"):
        assert outcomes[name] == ("failed" if name in broken else "passed")


@pytest.mark.on(trl=("1.20.0",))
def test_an_override_that_hands_back_sfts_loss_gets_no_warning(said):
    import trl

    class Logging(trl.SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    compatfix.apply(strict=True)
    rows = [{"input_ids": row} for row in examples()]
    own, plain = (sft_on(rows, cls, gradient_accumulation_steps=2).train().training_loss for cls in (Logging, None))
    assert own == pytest.approx(plain) and said("") == []
