"""A model that is trained without a dtype learns as in float32, in any loop, and stays as it was loaded."""

import copy
import io
from functools import partial

import pytest
import torch
import transformers
from accelerate import Accelerator

import compatfix
from compatfix.probes.kit import data, folders, models, ranks, training

pytestmark = pytest.mark.on(transformers=("5.0.0",))
load = transformers.AutoModelForCausalLM.from_pretrained
ROWS, RATE = data.tokens(16), 2e-5
BATCHES = [data.collate(ROWS[start : start + 2]) for start in range(0, 16, 2)]


def stored(dtype=torch.bfloat16):
    return folders.saved(models.llama(hidden_size=64, intermediate_size=256, initializer_range=0.05).to(dtype))


def flat(model):
    whole = (getattr(weight, "full_tensor", weight.detach)() for weight in model.parameters())
    return torch.cat([weight.detach().float().flatten() for weight in whole if weight.ndim == 2])


def share(train, folder=None, make=load):
    """Of the update in float32."""

    def update(model):
        before = flat(model)
        train(model)
        return flat(model) - before

    folder = folder or stored()
    got, wanted = update(make(folder)), update(load(folder, dtype="float32"))
    return (got @ wanted / (wanted @ wanted)).item()


def matrices(model):
    return [weight for weight in model.parameters() if weight.ndim == 2]


class Signs(torch.optim.Optimizer):
    """A user's own, with a moment and a counter."""

    def __init__(self, params, lr=RATE):
        super().__init__(params, {"lr": lr})
        self.calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for weight in group["params"]:
                moment = self.state[weight].setdefault("moment", torch.zeros_like(weight)).lerp_(weight.grad, 0.1)
                weight.sub_(moment.sign(), alpha=group["lr"])
        return loss


class WithMasters(Signs):
    @torch.no_grad()
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            weight.copy_(self.state[weight].setdefault("master", weight.float()).sub_(weight.grad.sign(), alpha=RATE))


class WithItsOwnList(Signs):
    def __init__(self, params):
        super().__init__(params)
        self.mine = list(params)

    @torch.no_grad()
    def step(self, closure=None):
        for weight in self.mine:
            weight.sub_(weight.grad.sign(), alpha=0.01)


OPTIMIZERS = {
    "adam": partial(torch.optim.Adam, lr=RATE, amsgrad=True, weight_decay=0.01),
    "adamw-foreach": partial(torch.optim.AdamW, lr=RATE, foreach=True),
    "adamw-fused": partial(torch.optim.AdamW, lr=RATE, fused=True),
    "sgd": partial(torch.optim.SGD, lr=2e-3),
    "sgd-foreach": partial(torch.optim.SGD, lr=1e-3, momentum=0.9, nesterov=True, foreach=True),
    "sgd-fused": partial(torch.optim.SGD, lr=1e-3, momentum=0.9, fused=True),
    "adafactor": partial(transformers.Adafactor, lr=RATE, relative_step=False, scale_parameter=False),
    "muon": lambda weights: torch.optim.Muon(weights, lr=3e-4),
    "own": Signs,
}


def by_hand(make, model, batches=BATCHES, optimizer=None, with_closure=False):
    optimizer = optimizer or make(matrices(model))

    @torch.enable_grad()
    def closure(batch):
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        return loss

    for batch in batches:
        loss = optimizer.step(partial(closure, batch)) if with_closure else (closure(batch), optimizer.step())[0]
        assert loss.isfinite()
    return optimizer


def by_trainer(model, resume=None, **options):
    trainer = training.trainer_for(model, ROWS, **{"max_steps": 8, "learning_rate": RATE, **options})
    trainer.train(resume)
    return trainer


def form(optimizer):
    saved = optimizer.state_dict()
    held = {(at, name): value for at, state in saved["state"].items() for name, value in state.items()}
    return saved["param_groups"], {
        key: (getattr(value, "shape", 0), getattr(value, "dtype", 0)) for key, value in held.items()
    }


@pytest.mark.parametrize("with_closure", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_learns_as_in_float32_and_its_state_keeps_its_form(name, with_closure):
    train = partial(by_hand, OPTIMIZERS[name], with_closure=with_closure)
    assert share(train) < 0.8
    unpatched = form(train(load(stored())))
    compatfix.apply(strict=True)
    assert share(train) == pytest.approx(1, abs=0.1)
    assert form(train(model := load(stored()))) == unpatched and model.dtype == torch.bfloat16


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_resume_by_hand_is_exact_and_draws_no_random_numbers(name):
    compatfix.apply(strict=True)
    folder, make = stored(), OPTIMIZERS[name]
    whole, first, resumed = (load(folder) for _ in range(3))
    generator = torch.get_rng_state()
    by_hand(make, whole)
    torch.save(by_hand(make, first, BATCHES[:3]).state_dict(), file := io.BytesIO())
    resumed.load_state_dict(first.state_dict())
    (optimizer := make(matrices(resumed))).load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    by_hand(make, resumed, BATCHES[3:], optimizer)
    assert torch.equal(flat(whole), flat(resumed)) and torch.equal(generator, torch.get_rng_state())


def test_a_constant_update_is_not_lost_in_a_large_or_a_transposed_tensor():
    compatfix.apply(strict=True)
    model = load(stored())
    model.large = torch.nn.Parameter(torch.ones(700, 500, dtype=torch.bfloat16).T)
    optimizer = torch.optim.SGD([model.large], lr=1e-4, momentum=0.5)
    for _ in range(200):
        model.large.grad = torch.ones_like(model.large)
        optimizer.step()
    fallen = 1 - model.large.float()
    assert fallen.mean().item() == pytest.approx(0.0398, rel=0.02) and fallen.std() < 0.015


def test_hooks_see_one_step_with_the_gradients_in_place():
    compatfix.apply(strict=True)
    model, seen = load(stored()), []
    optimizer = torch.optim.AdamW(model.parameters())
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        register(lambda held, *_: seen.append(held.param_groups[0]["params"][0].grad.dtype))
    by_hand(None, model, BATCHES[:1], optimizer)
    assert seen == [torch.bfloat16] * 2


LEFT_ALONE = {
    "named": (partial(load, dtype="bfloat16"), OPTIMIZERS["adam"]),
    "auto": (partial(load, dtype="auto"), OPTIMIZERS["adam"]),
    "cast": (lambda folder: load(folder).to(torch.bfloat16), OPTIMIZERS["adam"]),
    "master weights": (load, WithMasters),
    "its own list": (load, WithItsOwnList),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_a_choice_of_the_users_gives_the_unpatched_weights(name):
    def trained():
        by_hand(LEFT_ALONE[name][1], model := LEFT_ALONE[name][0](stored()))
        return flat(model)

    unpatched = trained()
    compatfix.apply(strict=True)
    load(stored())  # so that there is a model to act on
    assert torch.equal(trained(), unpatched)


def from_config(folder):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    model.load_state_dict(load(folder).state_dict())
    return model


@pytest.mark.parametrize(
    "make", [from_config, lambda folder: copy.deepcopy(load(folder).to("cpu"))], ids=["config", "copy"]
)
def test_trainer_trains_a_model_from_a_config_and_a_copy(make, said):
    compatfix.apply(strict=True)
    assert share(by_trainer, make=make) == pytest.approx(1, abs=0.1) and not said("rounded away")


def by_accelerate(model):
    model, optimizer = Accelerator(cpu=True).prepare(model, OPTIMIZERS["adam"](model.parameters()))
    by_hand(None, model, optimizer=optimizer)


def by_lightning(model):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), RATE)

    (module := Module()).model = model
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=1, accelerator="cpu", gradient_clip_val=1.0, **quiet).fit(module, iter(BATCHES))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "train", [by_trainer, by_accelerate, pytest.param(by_lightning, marks=pytest.mark.on(lightning=()))]
)
def test_any_loop(train, dtype):
    compatfix.apply(strict=True)
    other = load(folder := stored(dtype))
    assert share(train, folder) == pytest.approx(1, abs=0.1) and other.dtype == dtype


def test_checking_leaves_a_float16_model_as_it_is():
    compatfix.apply(strict=True)
    model = load(stored(torch.float16))
    assert compatfix.check(training.trainer_for(model, ROWS)).ok and model.dtype == model.config.dtype == torch.float16


@pytest.mark.parametrize("dtype", ["float32", None])
def test_a_checkpoint_resumes_exactly_and_in_its_dtype(dtype, tmp_path):
    """Those of 1.4.0 are float32."""
    compatfix.apply(strict=True)
    folder = stored()
    by_trainer(whole := load(folder, dtype=dtype), output_dir=str(tmp_path), save_strategy="steps", save_steps=3)
    by_trainer(resumed := load(folder), str(tmp_path / "checkpoint-3"))
    assert torch.equal(flat(whole), flat(resumed)) and resumed.dtype == whole.dtype


def test_a_float32_state_of_accelerate_resumes_in_float32(tmp_path):
    compatfix.apply(strict=True)
    folder, results = stored(), []
    for dtype in ("float32", None):
        accelerator, model = Accelerator(cpu=True), load(folder, dtype=dtype)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), RATE))
        if dtype:
            by_hand(None, model, BATCHES[:3], optimizer)
        (accelerator.save_state if dtype else accelerator.load_state)(tmp_path)
        by_hand(None, model, BATCHES[3:], optimizer)
        results.append(flat(model))
    assert torch.equal(*results)


def distributed(kind, folder, **options):
    from torch.distributed import fsdp

    if kind == "tensor parallel":
        return load(folder, distributed_config=transformers.distributed.DistributedConfig(tp_size=2), **options)
    model = load(folder, **options)
    if kind == "FSDP2":
        return fsdp.fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    if kind.startswith("FSDP"):
        return fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params="own" in kind)
    return torch.nn.parallel.DistributedDataParallel(model)


@pytest.mark.on(transformers=("5.27.1",))
@pytest.mark.parametrize(
    "kind", ["DDP", "DDP in float16", "FSDP", "FSDP with its own parameters", "FSDP2", "tensor parallel"]
)
def test_ranks_agree_and_shards_learn(kind):
    def run():
        torch.distributed.init_process_group("gloo")
        rank, before, weights = torch.distributed.get_rank(), flat(load(folder)), []
        for options in ({}, {"dtype": "float32"}):
            model = distributed(kind, folder, **options)
            optimizer = torch.optim.AdamW(model.parameters(), RATE, foreach=False)
            by_hand(None, model, BATCHES if kind == "tensor parallel" else BATCHES[rank:] + BATCHES[:rank], optimizer)
            with torch.distributed.fsdp.FullyShardedDataParallel.summon_full_params(model):
                weights.append(flat(model) - before)
                own = [weight.float().tolist() for weight in model.parameters() if not hasattr(weight, "full_tensor")]
                first, second = ranks.from_both((own, weights[-1].tolist()))
                assert first == second
        return (weights[0] @ weights[1] / (weights[1] @ weights[1])).item()

    folder = stored(torch.float16 if "float16" in kind else torch.bfloat16)
    compatfix.apply(strict=True)
    assert ranks.on_two_ranks(run) == pytest.approx(1, abs=0.1)


def test_what_an_override_does_to_the_model_around_its_parents_step_holds():
    class Guarded(torch.optim.AdamW):
        def step(self, closure=None):
            model.lm_head.weight.grad.zero_()
            super().step(closure)
            model.model.embed_tokens.weight.data.clamp_(min=0)

    compatfix.apply(strict=True)
    make, model = partial(Guarded, lr=RATE, weight_decay=0), load(stored())
    head = model.lm_head.weight.clone()
    by_hand(make, model)
    assert torch.equal(model.lm_head.weight, head) and model.model.embed_tokens.weight.min() == 0
    assert compatfix.status()["half-precision-default"].acted


def test_an_optimizer_that_cannot_step_on_copies_takes_the_unpatched_step(said):
    class Projecting(Signs):
        @torch.no_grad()
        def step(self, closure=None):
            for weight in self.param_groups[0]["params"]:
                weight.sub_(torch.eye(len(weight), dtype=torch.bfloat16) @ weight.grad)

    by_hand(Projecting, unpatched := load(stored()))
    compatfix.apply()
    by_hand(Projecting, patched := load(stored()))
    assert torch.equal(flat(patched), flat(unpatched)) and said("cannot step on float32 copies")


def test_a_float16_head_is_cast_with_its_model_and_sgd_beside_a_teacher_casts_nothing():
    compatfix.apply(strict=True)
    model, head = load(stored(torch.float16)), torch.nn.Linear(2, 2).half()
    torch.optim.SGD([{"params": model.parameters()}, {"params": head.parameters()}])
    assert model.dtype == head.weight.dtype == torch.float32
    teacher, student = (load(stored(torch.float16)) for _ in range(2))
    torch.optim.SGD(student.parameters())
    assert student.dtype == teacher.dtype == torch.float16
