"""One module a fault, each with a `FIX` record. Importing one imports neither torch nor transformers.

`common/` and `steps/` hold what several fixes share.
"""
