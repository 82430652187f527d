"""Training many users at once, each with their own weights, to keep a GPU busy."""
