"""Two processes over gloo."""

import copy
from functools import partial

import pytest
import torch
import transformers
from torch.nn.parallel import DistributedDataParallel

import compatfix
from compatfix.probes.kit import data, models, ranks, training
from compatfix.probes.kit.training import next_token, same_position

pytestmark = pytest.mark.on(transformers=("4.38.0",))
can_average = pytest.mark.on(transformers=("4.46.2",))
ROWS = data.tokens(24, ragged=True)
CASES = {"llama": (models.llama, next_token), "masked": (partial(models.bert, "ForMaskedLM"), same_position)}


def averaging(on):
    known = hasattr(transformers.TrainingArguments, "average_tokens_across_devices")
    return {"average_tokens_across_devices": on} if known else {}


def faults(make, objective, averaged, rows=ROWS, **options):
    twin, found = make(), []
    options = {"gradient_accumulation_steps": 4, "num_train_epochs": 3, **averaging(averaged), **options}
    for step in training.record(make(), rows, **options):
        windows = ranks.from_both(step.rows)
        windows = [sum(windows, [])] if averaged else windows
        loss = sum(objective(twin, data.collate([rows[number] for number in window])) for window in windows)
        found.append(training.deviation(step, twin, loss / len(windows)))
    return set(found)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("averaged", [False, pytest.param(True, marks=can_average)])
@pytest.mark.parametrize("rows", [ROWS, ROWS[:12]], ids=["short last window", "epoch shorter than a window"])
def test_each_step_is_its_windows_mean(case, averaged, rows):
    compatfix.apply()
    assert ranks.on_two_ranks(lambda: faults(*CASES[case], averaged, rows)) == {None}


@can_average
@pytest.mark.parametrize("multiplies", [False, True])
def test_a_users_counted_loss_is_not_multiplied_by_the_ranks_for_it(multiplies, said):
    class Counted(transformers.Trainer):
        loss_shifts_labels = True

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return next_token(model, inputs, reduction="sum") * (2 if multiplies else 1) / num_items_in_batch

    def run():
        return faults(models.llama, next_token, True, cls=Counted), len(said("must multiply by the number of ranks"))

    compatfix.apply()
    assert ranks.on_two_ranks(run) == ({None if multiplies else "gradient x0.500, logged loss x0.500"}, 1)


@can_average
def test_ranks_that_take_different_branches_agree_on_one_plan(said):
    class Branches(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = model(**inputs).loss
            return loss * 1 if self.args.process_index else loss

    def run():
        steps = training.record(CASES["masked"][0](), ROWS, Branches, gradient_accumulation_steps=2, **averaging(True))
        return len(steps), len(set(ranks.from_both(compatfix.status().plan)))

    compatfix.apply()
    assert ranks.on_two_ranks(run) == (9, 1)


@can_average
def test_a_routers_loss_in_training_and_evaluation():
    def run():
        make = partial(models.mixtral, output_router_logits=True, router_aux_loss_coef=1.0)
        rows, twin = data.tokens(8), make()
        (step,) = training.record(make(), rows, gradient_accumulation_steps=2, max_steps=1, **averaging(True))
        mean = lambda batches: sum(twin(**data.collate([rows[n] for n in b])).loss for b in batches) / 4  # noqa: E731
        fault = training.deviation(step, twin, mean(sum(ranks.from_both(step.batches), [])))
        trainer = training.trainer_for(make(), None, per_device_eval_batch_size=2, **averaging(True))
        return fault, trainer.evaluate(rows)["eval_loss"] / mean([[0, 1], [2, 3], [4, 5], [6, 7]]).item()

    compatfix.apply()
    assert ranks.on_two_ranks(run) == (None, pytest.approx(1, rel=1e-4))


@pytest.mark.on(transformers=("5.19.0",))
def test_the_factor_that_is_said_leaves_out_a_rank_without_labels(said):
    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *args):
            return range(16)

    def run():
        rows = [data.tokens(16, prompt=data.WIDTH * (number // 2 % 2))[number] for number in range(16)]
        options = {"gradient_accumulation_steps": 4, "max_steps": 1, **averaging(True)}
        return training.record(CASES["masked"][0](), rows, InOrder, **options)[0].gradient.norm().item(), said("×")

    stock, _ = ranks.on_two_ranks(run)
    compatfix.apply()
    norm, (message,) = ranks.on_two_ranks(run)
    assert stock / norm == pytest.approx(4, rel=1e-4) and "gradient was 4× too large" in message


def test_no_collective_is_added_to_a_steady_step_without_averaging():
    def collectives_in(steps):
        options = {"gradient_accumulation_steps": 2, "max_steps": steps, **averaging(False)}
        trainer = training.trainer_for(models.llama(), ROWS, **options)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            trainer.train()
        return sum(event.name.startswith("c10d::") for event in profile.events())

    def collectives():
        return collectives_in(6) - collectives_in(4)

    compatfix.apply(only=["ddp-last-batch-sync"])
    stock = ranks.on_two_ranks(collectives)
    compatfix.apply()
    assert ranks.on_two_ranks(collectives) == stock > 0


def sharded_step(case, averaged=False, evaluate_first=False, **fsdp):
    """The trainer after one SGD step under FSDP, and the weights that plain PyTorch gives for that step."""
    make, objective = CASES[case]
    if case == "masked":  # some releases of accelerate cannot shard BERT's tied head
        make = partial(models.bert, "ForTokenClassification", num_labels=data.WORDS)
    model, twin, rows = make(), make(), ROWS[:16]
    options = {"gradient_accumulation_steps": 4, "max_steps": 1, "optim": "sgd", "learning_rate": 1.0}
    arguments = training.arguments(**options, **averaging(averaged))
    ranks.as_if_on_gpus(**fsdp)
    trainer = transformers.Trainer(model=model, args=arguments, train_dataset=rows, data_collator=data.collate)
    seen = []
    trainer.floating_point_ops = lambda inputs: seen.extend(data.numbers(inputs["input_ids"])) or 0
    if evaluate_first:
        trainer.evaluate(rows)
    trainer.train()
    windows = [sum(ranks.from_both(seen), [])] if averaged else ranks.from_both(seen)
    (sum(objective(twin, data.collate([rows[n] for n in own])) for own in windows) / len(windows)).backward()
    return trainer, {name: old - old.grad for name, old in twin.named_parameters()}


def largest_difference(wanted, after):
    return max(float((weight - after[name]).abs().max()) for name, weight in wanted.items())


@pytest.mark.on(torch=("2.13.0",))
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("original_parameters", ["true", "false"])
def test_fsdp(case, original_parameters):
    def run():
        from torch.distributed.fsdp import FullyShardedDataParallel

        trainer, wanted = sharded_step(case, FSDP_USE_ORIG_PARAMS=original_parameters, FSDP_VERSION="1")
        assert isinstance(trainer.model_wrapped, FullyShardedDataParallel)
        with FullyShardedDataParallel.summon_full_params(trainer.model_wrapped):
            return largest_difference(wanted, dict(trainer.model_wrapped.named_parameters()))

    compatfix.apply()
    assert ranks.on_two_ranks(run) < 1e-5


@pytest.mark.on(transformers=("4.57.0",))
@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize("evaluate_first", [False, pytest.param(True, marks=pytest.mark.on(transformers=("5.27.1",)))])
@pytest.mark.parametrize("case", CASES)
def test_fsdp_2(case, averaged, evaluate_first):
    def run():
        fsdp = {"FSDP_VERSION": "2", "FSDP_RESHARD_AFTER_FORWARD": "true"}
        trainer, wanted = sharded_step(case, averaged, evaluate_first, **fsdp)
        after = {name: weight.full_tensor() for name, weight in trainer.model.named_parameters()}  # only if sharded
        return largest_difference(wanted, after)

    compatfix.apply()
    assert ranks.on_two_ranks(run) < 1e-5


@pytest.mark.on(accelerate=("1.14.0",))
@pytest.mark.parametrize(
    "options",
    [{}, {"bf16": True}, {"torch_compile": True, "torch_compile_backend": "eager"}, {"eval_on_start": True}],
    ids=str,
)
def test_predicting_first_leaves_one_ddp_and_one_autocast(options):
    def run():
        model, parts = models.llama(), {"eval_dataset": ROWS}
        trainer = training.trainer_for(model, ROWS, parts=parts, max_steps=2, learning_rate=0.1, **options)
        trainer.predict(ROWS)
        trainer.train()
        trainer.evaluate()
        trainer.train()
        wrappers = sum(isinstance(module, DistributedDataParallel) for module in trainer.model_wrapped.modules())
        bare = getattr(model, "_original_forward", model.forward).__func__ is type(model).forward
        return ranks.drift(model), wrappers, bare

    compatfix.apply()
    assert ranks.on_two_ranks(run) == (0, 1, True)


@pytest.mark.on(accelerate=("1.14.0",))
def test_fsdp_is_turned_off_by_evaluating_first_too():
    def wrapper():
        from accelerate import Accelerator, PartialState

        PartialState(cpu=True)
        ranks.as_if_on_gpus(FSDP_VERSION="1")
        accelerator = Accelerator()
        evaluated = accelerator.prepare_model(models.llama(), evaluation_mode=True)
        return type(accelerator.prepare(accelerator.prepare(copy.deepcopy(evaluated)))).__name__

    assert ranks.on_two_ranks(wrapper) == "LlamaForCausalLM"
    compatfix.apply()
    assert ranks.on_two_ranks(wrapper) == "FullyShardedDataParallel"


def test_check_on_two_ranks_leaves_them_in_step():
    def run():
        model = models.llama()
        trainer = training.trainer_for(model, ROWS, gradient_accumulation_steps=4, max_steps=2, learning_rate=0.1)
        verdict = compatfix.check(trainer)
        trainer.train()
        return verdict.outcome, ranks.drift(model)

    compatfix.apply()
    assert ranks.on_two_ranks(run) == ("consistent under accumulation", 0)
