"""A short SGD run under some engine, replayed in plain PyTorch."""

import torch
import transformers

from compatfix.probes.kit import data, ranks, training

RATE = 0.2


def sgd(**options):
    """Arguments for an epoch of six micro-batches in windows of four and two, and one more window."""
    plain = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "dataloader_pin_memory": False}
    return training.arguments(**{"gradient_accumulation_steps": 4, "max_steps": 3, **plain, **options})


def train(model, arguments, rows, cls=transformers.Trainer, resume=None, **parts):
    """The trainer after its run. Its `windows` hold the rows of each step."""

    class NextWindow(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            windows.append([])

    windows = [[]]
    trainer = cls(model, arguments, data.collate, rows, callbacks=[NextWindow()], **parts)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.floating_point_ops = lambda inputs: windows[-1].extend(data.numbers(inputs["input_ids"])) or 0
    trainer.train(resume)
    trainer.windows = windows[:-1]
    return trainer


def largest_error(trainer, weights, twin, rows, objective, same_data=False):
    """Among the change of the weights, the logged losses and the logged norms, relative to plain PyTorch's."""
    start = [weight.detach().clone() for weight in twin.parameters()]
    optimizer, arguments, errors = torch.optim.SGD(twin.parameters(), RATE), trainer.args, []
    each_rank = [trainer.windows] if same_data or arguments.world_size == 1 else ranks.from_both(trainer.windows)
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert len(logs) == len(trainer.windows) == arguments.max_steps
    for logged, windows in zip(logs, zip(*each_rank)):
        windows = [sum(windows, [])] if getattr(arguments, "average_tokens_across_devices", False) else windows
        loss = sum(objective(twin, data.collate([rows[number] for number in own])) for own in windows) / len(windows)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), arguments.max_grad_norm or torch.inf)
        optimizer.step()
        errors.append(abs(logged["loss"] / loss.item() - 1))
        if arguments.max_grad_norm:
            errors.append(abs(logged["grad_norm"] / norm.item() - 1))
    moved, apart = (
        torch.cat([(one - wanted).detach().flatten() for one, wanted in zip(side, twin.parameters())]).norm()
        for side in (start, weights)
    )
    return max(*errors, float(apart / moved))
