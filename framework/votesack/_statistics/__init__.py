"""The fits that the core and the plugins share. They know nothing of pools."""
