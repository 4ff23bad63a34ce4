"""What compatfix adds to every run. They come last, so that the watch is outermost and can take itself off."""

MODULES = (
    "run_record",
    "watch",
)
