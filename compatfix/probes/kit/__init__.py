"""What probes share: tiny models, data, a Trainer that records, and a second rank."""

from compatfix.probes.kit import data, models, ranks, training

__all__ = ["data", "models", "ranks", "training"]
