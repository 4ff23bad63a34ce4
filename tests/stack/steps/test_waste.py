"""Work is left out only where it could change nothing."""

import pickle
import sys
import types

import pytest
import torch
import transformers
import wrapt
from accelerate import Accelerator

import compatfix
from compatfix.probes.kit import data, models, training

pytestmark = pytest.mark.on(transformers=("4.38.0",))


def train(model, callback=None, **options):
    parts = {"callbacks": [callback] if callback else []}
    trainer = training.trainer_for(model, data.tokens(8), parts=parts, gradient_accumulation_steps=2, **options)
    trainer.train()
    return trainer


def test_total_flos_is_stocks_also_for_a_model_that_changes_size():
    class Changes(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 1:
                model.model.layers[0].extra = torch.nn.Linear(5, 5)
            elif state.global_step == 2:
                model.model.layers[0].extra.weight.data = torch.zeros(9, 9)
            elif state.global_step == 3:
                del model.model.layers[0].extra.bias

    stock = train(models.llama(), Changes(), max_steps=5).state.total_flos
    compatfix.apply()
    assert train(models.llama(), Changes(), max_steps=5).state.total_flos == stock > 0


def test_a_module_that_left_training_mode_is_put_back():
    class Disturbs(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, model, **kwargs):
            model.model.layers[0].mlp.eval()
            model.model.layers[0].added = torch.nn.Dropout().eval()

    compatfix.apply()
    model, modes = models.llama(), []
    model.model.register_module("absent", None)
    model.register_forward_pre_hook(lambda *_: modes.append(all(one.training for one in model.modules())))
    train(model, Disturbs(), max_steps=2)
    assert modes == [True] * 4


def _with_own_train(where, calls):
    def counting(module, mode=True):
        calls.append(mode)
        return torch.nn.Module.train(module, mode)

    def assigning(module, name, value):
        calls.extend([value] if name == "training" else [])
        torch.nn.Module.__setattr__(module, name, value)

    model = models.llama()
    mlp, mixin = model.model.layers[0].mlp, type("Mixin", (torch.nn.Module,), {"train": counting})
    if where == "an instance":
        mlp.train = types.MethodType(counting, mlp)
    elif where == "a layer's class":
        mlp.__class__ = type("Mlp", (mixin, type(mlp)), {})
    elif where == "__setattr__":
        mlp.__class__ = type("Mlp", (type(mlp),), {"__setattr__": assigning})
    elif where == "a mixin of the model":
        model.__class__ = type("Model", (type(model), mixin), {})
    else:
        model.model.__class__ = type("Body", (type(model.model), mixin), {})
    return model


@pytest.mark.parametrize(
    "where", ["an instance", "a layer's class", "__setattr__", "a mixin of the model", "a mixin of its body"]
)
def test_a_users_own_switch_of_mode_is_called_as_often_as_before(where):
    stock, patched = [], []
    train(_with_own_train(where, stock), max_steps=2)
    compatfix.apply()
    train(_with_own_train(where, patched), max_steps=2)
    assert patched == stock and stock.count(True) >= 4


@pytest.mark.parametrize("first", ["the proxy", "compatfix"])
@pytest.mark.parametrize("owner", [torch.nn.Module, torch.nn.Linear, transformers.PreTrainedModel])
def test_a_proxy_around_train_is_called_as_often_as_before(owner, first, monkeypatch):
    def calls_with(apply):
        calls = []

        def counting(method, module, args, kwargs):
            calls.append(args)
            return method(*args, **kwargs)

        with monkeypatch.context() as patch:
            if first == "compatfix":
                apply()
            patch.setattr(owner, "train", wrapt.FunctionWrapper(owner.train, counting))
            apply()
            train(models.llama(), max_steps=2)
            if first == "the proxy":
                compatfix.revert()
        return len(calls)

    assert calls_with(compatfix.revert) == calls_with(compatfix.apply) >= 4


def test_a_module_that_holds_its_parent_does_not_hang_the_run():
    class Holder(torch.nn.Module):
        def train(self, mode=True):
            return self

    class Attaches(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            model.holder = Holder()
            model.holder.parent = model

    compatfix.apply()
    assert train(models.llama(), Attaches(), max_steps=2).state.global_step == 2


def test_train_takes_what_it_took_and_can_be_borrowed_and_pickled():
    class Mixin(torch.nn.Module):
        def train(self, mode=None, freeze=False):
            self.given = mode, freeze
            return self

    def outcomes():
        model = type("Model", (transformers.LlamaForCausalLM, Mixin), {})(models.llama().config)
        borrower = type("Borrower", (torch.nn.Module,), {"train": transformers.PreTrainedModel.train})()
        for call in (model.train, lambda: model.train(freeze=True), borrower.train):
            try:
                yield vars(call()).get("given")
            except (TypeError, AttributeError) as error:  # where upstream has a `train` of its own
                yield type(error)

    stock = list(outcomes())
    compatfix.apply()
    assert list(outcomes()) == stock
    assert pickle.loads(pickle.dumps(transformers.LlamaForCausalLM.train)) is transformers.LlamaForCausalLM.train


@pytest.mark.on(transformers=("5.0.0",))
def test_a_forward_that_switches_modes_compiles_as_before():
    class Toggles(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, **kwargs):
            self.model.train()
            return super().forward(input_ids=input_ids, labels=labels)

    def breaks():
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        train(Toggles(models.llama().config), max_steps=1, torch_compile=True, torch_compile_backend="eager")
        counters = torch._dynamo.utils.counters
        return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())

    compatfix.apply(exclude=["train-mode-walk"])
    without = breaks()
    compatfix.apply()
    assert compatfix.status()["train-mode-walk"].state == "applied"
    assert breaks() == without == (1, 0)


@pytest.mark.on(accelerate=("0.30.0",), **{"lomo-optim": ("0.1.1",)})
def test_a_lomo_optimizer_is_still_recognised():
    compatfix.apply()
    assert "lomo_optim" not in sys.modules
    from lomo_optim import Lomo

    optimizer = Accelerator(cpu=True).prepare(Lomo(torch.nn.Linear(1, 1)))
    optimizer.step()  # its own `step` raises, so accelerate must leave that out
    with pytest.raises(NotImplementedError):
        optimizer.optimizer.step()
