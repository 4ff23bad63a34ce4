"""The names that a record's `bites_if` may use: each in words, and how a run's folder shows it.

A test is given the run and a transformers release that it may have had. It answers None where the folder cannot tell.
"""

from compatfix.doctor.circumstances import data, models, resuming, steps

CIRCUMSTANCES = {**steps.CIRCUMSTANCES, **resuming.CIRCUMSTANCES, **data.CIRCUMSTANCES, **models.CIRCUMSTANCES}
