"""A run's settings, from the user's flags to the constants that are derived from the data."""
