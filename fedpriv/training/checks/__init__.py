"""Finding the faults of a model or a task before any privacy is spent."""
