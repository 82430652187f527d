"""A simulated run from start to finish: its settings, its folder and its rounds."""
