"""Handing a trained model over."""
