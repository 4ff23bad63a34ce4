import importlib.metadata
import importlib.util
import sys
from pathlib import Path

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def share_bytecode(package):
    """Let the environments that have one release of a large package compile it once. It saves the matrix minutes."""
    if spec := importlib.util.find_spec(package):
        own = Path(sys.pycache_prefix, *Path(spec.origin).parent.parts[1:])
        shared = Path(sys.pycache_prefix, f"{package}-{importlib.metadata.version(package)}")
        for folder in (own.parent, shared):
            folder.mkdir(parents=True, exist_ok=True)
        if not own.exists():
            own.symlink_to(shared)


if sys.pycache_prefix:  # which tox.ini sets
    for name in ("torch", "transformers", "sympy", "numpy", "pandas", "scipy"):
        share_bytecode(name)
