"""Code written for an earlier release: the tables of what has vanished, and the few mechanisms that read them.

The tables are `names`, `renames`, `trl_keywords` and `signatures`. They and `lookup` import nothing heavy.
"""
