"""Save a model, and look for the versions of its stack beside it."""

from __future__ import annotations

from pathlib import Path

import accelerate

from compatfix.probes import Finding
from compatfix.probes.kit import models, training


def probe() -> Finding:
    trainer = training.trainer_for(models.llama(), None)
    trainer.save_model()
    files = Path(trainer.args.output_dir).glob("*.json")
    naming = [file.name for file in files if f'"accelerate": "{accelerate.__version__}"' in file.read_text()]
    return Finding(not naming, f"accelerate's version is in {naming[0] if naming else 'no saved file'}")
