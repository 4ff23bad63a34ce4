"""The newest release with a fault mended in this process, as a later one or a fork may have it."""

import pytest
import transformers
from accelerate import Accelerator

import compatfix
from compatfix.probes.kit import data, ranks, scoring, training

pytestmark = pytest.mark.on(transformers=("5.27.1",))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_that_evaluation_leaves_unprepared_is_wrapped_once(compiled, said):
    prepare_model, evaluate, prepared = Accelerator.prepare_model, transformers.Trainer.evaluate, []

    def wrapping_a_marked_model(self, model, device_placement=None, evaluation_mode=False):
        vars(model).pop("_is_accelerate_prepared", None)
        prepared.append(evaluation_mode)
        return prepare_model(self, model, device_placement, evaluation_mode)

    def leaving_no_wrapper(self, *args):
        metrics = evaluate(self, *args)
        self.model_wrapped = self.model
        return metrics

    def work():
        Accelerator.prepare_model, transformers.Trainer.evaluate = wrapping_a_marked_model, leaving_no_wrapper
        compatfix.apply()
        options = {"torch_compile_backend": "eager"} if compiled else {}
        trainer = training.trainer_for(scoring.Echo(), data.tokens(4), max_steps=1, **options)
        trainer.evaluate(data.tokens(2))
        trainer.train()
        wrappers = [one for one in trainer.model_wrapped.modules() if "DistributedDataParallel" in type(one).__name__]
        return len(wrappers), prepared, said("evaluate-before")

    assert ranks.on_two_ranks(work) == (1, [True, False], [])
