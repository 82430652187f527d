"""What public data add to a run: pretraining, mixing and projection on a basis."""
