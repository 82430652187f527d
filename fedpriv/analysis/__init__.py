"""Attacks on the real training path. Training never imports this package."""
