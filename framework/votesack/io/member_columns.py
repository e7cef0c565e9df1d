from votesack.io.layout import splits as splits  # MOVED
