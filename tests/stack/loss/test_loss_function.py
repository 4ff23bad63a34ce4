"""Assigning and compiling a model's loss."""

import copy
import pickle
from functools import partial

import pytest
import torch
import transformers
from torch import nn

import compatfix
from compatfix.probes.kit import data, models, training

pytestmark = pytest.mark.on(transformers=("4.46.0",))
BATCH = data.collate(data.tokens(2))


class Seven(nn.Module):
    def forward(self, logits, labels, **kwargs):
        return logits.sum() * 0 + 7


class Exact(nn.Module):
    def forward(self, logits, labels, vocab_size):
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def seven(logits, **kwargs):
    return logits.sum() * 0 + 7


class Tagger(transformers.PreTrainedModel):
    config_class = transformers.BertConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = nn.Embedding(data.WORDS, data.WORDS)
        self.loss_function = nn.CrossEntropyLoss(weight=torch.linspace(0.1, 3, data.WORDS))
        self.post_init()

    def _init_weights(self, module):
        pass

    def forward(self, input_ids, labels, **kwargs):
        logits = self.table(input_ids)
        return {"loss": self.loss_function(logits.flatten(0, 1), labels.flatten()), "logits": logits}


class MisfitLlama(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.loss_function = nn.CrossEntropyLoss(weight=torch.ones(data.WORDS))


def compiled(model, backend="eager"):
    return torch.compile(model, backend=backend, fullgraph=True)(**BATCH)["loss"].item()


@pytest.mark.parametrize("loss", [Seven(), seven], ids=["module", "function"])
def test_an_assigned_loss_is_one_models_own_through_copies_and_compiling(loss):
    compatfix.apply()
    plain, model = models.llama(), models.llama()
    model.loss_function = loss
    assert model.loss_function is loss
    for one in (model.to(torch.float64).float(), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert one(**BATCH).loss == 7
    stock = plain(**BATCH).loss.item()
    assert [compiled(one) for one in (plain, model, plain)] == pytest.approx([stock, 7, stock])
    del model.loss_function
    assert model(**BATCH).loss == stock


@pytest.mark.parametrize("cls", [Tagger, MisfitLlama])
def test_a_module_assigned_in_init_survives_saving(cls, tmp_path):
    compatfix.apply()
    model = cls(transformers.BertConfig() if cls is Tagger else models.llama().config)
    model.loss_function.weight[5] = 9
    model.save_pretrained(tmp_path)
    loaded = cls.from_pretrained(tmp_path)
    assert loaded.loss_function.weight[5] == 9
    assert loaded(**BATCH)["loss"] == model(**BATCH)["loss"]


def test_a_module_that_forward_cannot_call_leaves_the_stock_loss_and_warns(said):
    model = models.llama()
    model.loss_function = nn.CrossEntropyLoss()
    stock = model(**BATCH).loss.item()
    compatfix.apply()
    assert compiled(model) == pytest.approx(stock)
    assert model(**BATCH).loss == stock
    assert len(said("cannot call the CrossEntropyLoss")) == 1
    rows = data.tokens(8, ragged=True)
    assert training.against_one_batch(model, rows, training.next_token, gradient_accumulation_steps=4) is None


def test_an_assigned_module_without_kwargs_is_a_mean_and_weighs_its_labels_once_declared():
    compatfix.apply()
    model = models.llama()
    model.loss_function = Exact()
    run = partial(training.against_one_batch, model, objective=training.next_token, gradient_accumulation_steps=4)
    assert run(data.tokens(8)) is None
    assert "off in direction" in run(data.tokens(8, ragged=True))
    declared = type("Declared", (transformers.Trainer,), {"loss_is_scaled_for_ga": False, "loss_shifts_labels": True})
    assert run(data.tokens(8, ragged=True), cls=declared) is None


def test_labels_follow_the_logits_under_compile():
    compatfix.apply()
    model = models.llama("ForQuestionAnswering")
    model.qa_outputs.register_forward_hook(lambda module, inputs, output: output.to("meta"))
    places = torch.tensor([1, 2])
    run = torch.compile(model, backend="eager", fullgraph=True)
    assert run(input_ids=BATCH["input_ids"], start_positions=places, end_positions=places).loss.is_meta


@pytest.mark.on(transformers=("4.46.0", "4.46.1"))
def test_inductor_compiles_the_loss_whole():
    compatfix.apply()
    model = models.own_model("OwnForCausalLM")
    assert compiled(model, "inductor") == pytest.approx(model(**BATCH)["loss"].item())
