"""A Python device: its folder, its own data, its owner's policy and its process."""
