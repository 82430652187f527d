"""Models that choose a class: of an image, or of the next character."""
