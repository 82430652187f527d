"""What a run keeps: its folder, its checkpoints and its secrets."""
