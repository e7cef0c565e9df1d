from votesack.io.suspects import with_repeats_grouped as with_repeats_grouped  # MOVED
