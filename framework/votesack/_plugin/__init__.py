"""What every component stands on: options, kinds, the registry, and errors that give their path."""
