"""Was a run hurt? What its folder shows, held against the condition of each record."""
