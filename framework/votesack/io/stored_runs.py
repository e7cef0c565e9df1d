from votesack.experiments.records import Run as _Run3  # noqa: F401  # MOVED
