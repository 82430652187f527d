"""The nodes of a simulation: this process, Ray's actors or Flower's engine."""
