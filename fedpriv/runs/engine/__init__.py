"""The round loop, the private rounds that it steps through, and where their clients run."""
