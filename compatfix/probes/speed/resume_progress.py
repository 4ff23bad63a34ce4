"""Resume on a stream, and look for a count of the skipped batches."""

from __future__ import annotations

import io
from contextlib import redirect_stderr

from compatfix.probes import Finding
from compatfix.probes.kit import data, scoring, training


def probe() -> Finding:
    rows = data.Stream(data.tokens(16))
    whole = training.trainer_for(scoring.Echo(), rows, max_steps=3, save_strategy="steps", save_steps=3)
    whole.train()
    with redirect_stderr(io.StringIO()) as shown:
        resumed = training.trainer_for(scoring.Echo(), rows, max_steps=5, disable_tqdm=False)
        resumed.train(training.without_rng_state(f"{whole.args.output_dir}/checkpoint-3"))
    is_counted = "0/3" in shown.getvalue()
    return Finding(not is_counted, f"three batches are skipped {'with' if is_counted else 'without'} a progress bar")
