from votesack.runtime.member import ModelsConfig as ModelsConfig  # MOVED
