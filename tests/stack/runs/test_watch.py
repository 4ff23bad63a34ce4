"""The watch warns of each broken invariant once, is silent in healthy runs, and changes none."""

import random
from functools import partial

import pytest
import torch
import transformers

import compatfix
from compatfix.probes.kit import data, models, ranks, training

pytestmark = pytest.mark.on(transformers=("4.38.0",))
ROWS = data.tokens(16)


def run(model=None, rows=ROWS, cls=None, parts=None, **options):
    trainer = training.trainer_for(model or models.llama(), rows, cls, parts, **{"max_steps": 5, **options})
    trainer.train()
    return trainer


def with_a_stale_optimizer(change):
    model = models.llama()
    optimizer = torch.optim.AdamW(model.parameters())
    change(model)
    run(model, parts={"optimizers": (optimizer, None)})


def cut_after_the_body():
    model = models.llama()
    model.model.norm.register_forward_hook(lambda module, inputs, output: output.detach())
    run(model)


def branch_under_no_grad():
    model = models.llama()
    branch = model.model.layers[0].mlp
    branch.forward = torch.no_grad()(branch.forward)
    run(model)


class CutsTheLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return torch.tensor(model(**inputs).loss.item(), requires_grad=True)


class ClearsTheGradient(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, optimizer, **kwargs):
        optimizer.optimizer.register_step_pre_hook(lambda own, *_: own.zero_grad())


FAULTS = {
    "bf16 weights": (lambda: run(models.llama().bfloat16(), learning_rate=1e-5), "not change", "model.float()"),
    "bf16 weights in a long warm-up": (
        lambda: run(models.llama().bfloat16(), learning_rate=1e-5, warmup_steps=100),
        "not change",
    ),
    "a cleared gradient": (lambda: run(parts={"callbacks": [ClearsTheGradient()]}), "not change", "zero_grad"),
    "a replaced head": (
        partial(with_a_stale_optimizer, lambda model: setattr(model, "lm_head", torch.nn.Linear(16, data.WORDS))),
        "lm_head.weight",
        "replaced or resized",
    ),
    "a detach": (cut_after_the_body, "no gradient", "embed_tokens"),
    "a branch under no_grad": (branch_under_no_grad, "no gradient", "mlp.gate_proj"),
    "a loss that is a new tensor": (partial(run, cls=CutsTheLoss), "no gradient", "embed_tokens"),
    "no label": (
        lambda: run(rows=data.tokens(16, prompt=data.WIDTH), gradient_accumulation_steps=2),
        "every label",
    ),
}


@pytest.mark.parametrize("case", FAULTS)
def test_a_broken_invariant_gets_one_warning(case, said):
    compatfix.apply()
    action, *words = FAULTS[case]
    action()
    (warning,) = compatfix.status().warnings
    assert all(word in warning for word in words) and len(said(warning)) == 1
    assert len(warning.splitlines()) == 3 and max(map(len, warning.splitlines())) < 140


def test_an_invariant_is_named_silenced_alone_and_stops_a_strict_run():
    def both():
        model = models.llama().bfloat16()
        model.model.norm.register_forward_hook(lambda module, inputs, output: output.detach())
        return run(model, learning_rate=1e-6, max_steps=9)

    def names():
        both()
        return [warning.partition(":")[0] for warning in compatfix.status().warnings]

    compatfix.apply()
    assert names() == ["missing-gradient", "unchanged-weights"]
    compatfix.apply(exclude=["missing-gradient"])
    assert names() == ["unchanged-weights"]
    compatfix.apply(strict=True, exclude=["unchanged-weights"])
    with pytest.raises(compatfix.BrokenInvariantError, match="missing-gradient"):
        both()


@pytest.mark.on(transformers=("5.27.1",))
@pytest.mark.parametrize("version", ["1", "2"])
def test_each_rank_watches_its_own_shard_under_fsdp(version):
    def names(callbacks, rows):
        arguments = training.arguments(max_steps=4)
        ranks.as_if_on_gpus(
            FSDP_VERSION=version,
            FSDP_USE_ORIG_PARAMS="true",
            **{"FSDP_RESHARD_AFTER_FORWARD": "true"} if version == "2" else {},
        )
        transformers.Trainer(models.llama(), arguments, data.collate, rows, callbacks=callbacks).train()
        return [one.partition(":")[0] for one in compatfix.status().warnings], compatfix.status()["watch"].state

    compatfix.apply()
    shifted = [{**row, "labels": row["labels"].roll(-1)} for row in ROWS]
    assert ranks.on_two_ranks(partial(names, [], ROWS)) == ([], "applied")
    assert ranks.on_two_ranks(partial(names, [ClearsTheGradient()], shifted))[0] == [
        "labels-shifted",
        "unchanged-weights",
    ]


def test_an_encoder_under_no_grad_may_be_deliberate_and_its_warning_has_the_line_that_silences_it():
    def warnings():
        model = models.llama()
        model.model.forward = torch.no_grad()(model.model.forward)
        return run(model) and compatfix.status().warnings

    compatfix.apply()
    (warning,) = warnings()
    exec(warning.splitlines()[1].partition("If deliberate")[2].partition("): ")[2])
    assert warnings() == ()


def test_a_second_run_is_warned_too(said):
    compatfix.apply()
    cut_after_the_body()
    cut_after_the_body()
    assert len(said("no gradient")) == 2


def test_it_is_excluded_by_its_id():
    compatfix.apply(exclude=["watch"])
    cut_after_the_body()
    assert compatfix.status().warnings == ()


@pytest.mark.parametrize("past_the_wrapper", [False, True])
def test_ranks_that_drift_apart(past_the_wrapper):
    class Calls(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return (self.model if past_the_wrapper else model)(**inputs).loss

    compatfix.apply()
    warnings = ranks.on_two_ranks(lambda: run(cls=Calls) and compatfix.status().warnings)
    assert ["differ between ranks" in one for one in warnings] == [True] * past_the_wrapper


def frozen_body():
    model = models.llama()
    model.model.requires_grad_(False)
    return run(model)


def zero_matrix():
    model = models.llama()
    model.model.layers[0].mlp.down_proj.weight.data.zero_()
    return run(model)


def unused_pooler():
    model = models.bert("ForMaskedLM")
    model.bert.pooler = models.bert("Model").pooler
    return run(model)


def frozen_encoder_with_an_unused_pooler():
    model = models.bert("ForTokenClassification", num_labels=data.WORDS).requires_grad_(False)
    model.classifier.requires_grad_()
    model.bert.pooler = models.bert("Model").pooler
    return run(model)


def unused_tensor_around_frozen_layers():
    """As Wav2Vec2's `masked_spec_embed` is, without SpecAugment."""
    model = models.llama()
    model.model.embed_tokens.requires_grad_(False)
    model.model.mask = torch.nn.Parameter(torch.zeros(16))
    return run(model)


def second_optimizer():
    model = models.llama()
    first, second = torch.optim.AdamW(model.model.parameters()), torch.optim.AdamW(model.lm_head.parameters())

    class Steps(transformers.Trainer):
        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            second.step()
            return loss

    return run(model, cls=Steps, parts={"optimizers": (first, None)})


def second_optimizer_that_has_not_stepped():
    model = models.llama()
    first, second = torch.optim.AdamW(model.model.parameters()), torch.optim.AdamW(model.lm_head.parameters())
    run(model, parts={"optimizers": (first, None)})
    second.step()


class Distilling(torch.nn.Module):
    """The teacher runs first, and is not frozen."""

    def __init__(self, make, view=lambda inputs: inputs):
        super().__init__()
        self.teacher, self.student, self.view = make(), make(), view

    def forward(self, inputs):
        with torch.no_grad():
            wanted = self.teacher(self.view(inputs))[0]
        return {"loss": torch.nn.functional.mse_loss(self.student(self.view(inputs))[0], wanted + 1)}


def layers():
    return torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))


def student_with_frozen_embeddings():
    model = Distilling(models.llama)
    model.student.get_input_embeddings().requires_grad_(False)
    run(model, [{"inputs": row["input_ids"]} for row in ROWS])


def steps_in_the_backward_pass():
    def step(weight):
        weight.data.add_(weight.grad, alpha=-0.1)
        weight.grad = None

    model = models.llama()
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(step)
    return run(model)


def unread_layer_under_checkpointing():
    """As the last layer of Llava's vision tower is."""
    model = models.llama(num_hidden_layers=2)
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: inputs[0])
    return run(model, gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": True})


class Overflows(transformers.Trainer):
    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        self.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-8)


def skipped_first_steps():
    model = models.llama()
    model.lm_head.register_forward_hook(lambda module, inputs, output: output * 1000)
    scale = run(model, cls=Overflows, max_steps=12).accelerator.scaler.get_scale()
    assert 2.0**55 < scale < 2.0**127  # some steps were skipped, and some taken


def skipped_by_a_fused_optimizer():
    """The overflow is in one value that the watch does not sample, and accelerate does not see the skip."""

    class Scaled(transformers.Trainer):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            self.accelerator.scaler = torch.amp.GradScaler("cpu")

    model, overflows = models.llama(), iter([torch.inf] * 4)
    spike = torch.zeros(model.lm_head.weight.numel()).index_fill(0, torch.tensor(-1 % 768), 1).view(data.WORDS, 16)
    model.lm_head.weight.register_hook(lambda gradient: gradient.masked_fill(spike > 0, next(overflows, 0.0)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    trainer = run(model, cls=Scaled, parts={"optimizers": (optimizer, None)}, max_steps=8)
    assert trainer.accelerator.scaler.get_scale() == 2.0**12


HEALTHY = {
    "a warm-up from zero": partial(run, warmup_steps=1000),
    "a rate of zero": partial(run, learning_rate=0.0),
    "experts that warm up from zero": lambda: [
        run(models.mixtral(num_local_experts=32, num_experts_per_tok=1), seed=seed, warmup_steps=50)
        for seed in range(3)
    ],
    "a fused optimizer that skips by itself": skipped_by_a_fused_optimizer,
    "unused experts": lambda: run(models.mixtral(num_local_experts=32, num_experts_per_tok=1)),
    "an unused pooler": unused_pooler,
    "a frozen body": frozen_body,
    "a frozen encoder with an unused pooler": frozen_encoder_with_an_unused_pooler,
    "an unused tensor around frozen layers": unused_tensor_around_frozen_layers,
    "a second optimizer": second_optimizer,
    "a second optimizer that has not stepped": second_optimizer_that_has_not_stepped,
    "a teacher": lambda: run(Distilling(layers), [{"inputs": torch.ones(4)}] * 16),
    "a teacher with a view of its own": lambda: run(Distilling(layers, torch.sin), [{"inputs": torch.ones(4)}] * 16),
    "a teacher before frozen embeddings": student_with_frozen_embeddings,
    "steps in the backward pass": steps_in_the_backward_pass,
    "an unread layer under reentrant checkpointing": unread_layer_under_checkpointing,
    "a zero matrix": zero_matrix,
    "tied weights": lambda: run(models.gpt2()),
    "skipped first steps": skipped_first_steps,
    "bf16 autocast": partial(run, bf16=True),
    "checkpointing": partial(run, gradient_checkpointing=True),
    "SGD at a small rate, clipped": partial(run, optim="sgd", learning_rate=1e-7, max_grad_norm=0.01),
    "Adafactor": partial(run, optim="adafactor"),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_run_is_silent(case):
    compatfix.apply(strict=True)
    HEALTHY[case]()
    assert compatfix.status().warnings == ()
    assert compatfix.status()["watch"].state == "applied"


@pytest.mark.on(transformers=("4.49.0",))
def test_text_through_a_vision_model_is_silent():
    compatfix.apply(strict=True)
    run(models.llava())
    assert compatfix.status().warnings == ()


def test_a_watched_run_equals_an_unwatched_one_and_the_watch_ends():
    def outcome():
        model, forwards, hooked = models.bert("ForMaskedLM", hidden_dropout_prob=0.5), [], []
        model.register_forward_hook(lambda *args: forwards.append(1))

        class Looks(transformers.TrainerCallback):
            def on_step_begin(self, *args, **kwargs):
                hooked.append("on_step_end" in vars(trainer.callback_handler))

        trainer = training.trainer_for(model, ROWS, parts={"callbacks": [Looks()]}, max_steps=6)
        trainer.train()
        weights = torch.cat([one.flatten() for one in model.parameters()]).tolist()
        return hooked, (weights, len(forwards), random.random(), torch.rand(()).item())

    compatfix.apply(only=["watch"])
    hooked, watched = outcome()
    compatfix.revert()
    assert hooked == [True] * 3 + [False] * 3
    assert watched == outcome()[1]


@pytest.mark.on(transformers=("4.46.0",))
def test_a_run_says_what_differs_from_stock_and_nothing_else(said):
    compatfix.apply()
    run(rows=data.tokens(16, prompt=1))
    assert said("") == [] and "LlamaForCausalLM" in compatfix.status().plan
    run(models.bert("ForMaskedLM"), data.tokens(16, ragged=True), gradient_accumulation_steps=4)
    (change,) = compatfix.status().changes
    assert "(gradient-accumulation)" in change and said("had the same weight")


@pytest.mark.on(transformers=("5.19.0",))
def test_an_error_of_scale_is_said_with_its_number(said):
    compatfix.apply()
    run(models.bert("ForSequenceClassification"), data.classes(16), gradient_accumulation_steps=4)
    assert len(said("The logged loss and the gradient were 4× too large (gradient-accumulation)")) == 1
