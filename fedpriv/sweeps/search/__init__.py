"""The search for learning rates and a clip norm."""
