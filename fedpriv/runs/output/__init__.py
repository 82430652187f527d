"""What a run shows: progress, warnings, its summary and its plot."""
