"""Labelled images: reading them, and the memory-mapped store that keeps them decoded."""
