"""Faster ways to the same update, for the commonest kinds of model on a CPU."""
