"""A researcher's own steps of local training. Start reading at `spec`."""
