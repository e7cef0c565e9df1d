from votesack_plugins.featurizers import terms_of as terms_of  # MOVED
