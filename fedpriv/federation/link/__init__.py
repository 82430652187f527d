"""Everything that uses Flower's private names, which is why Flower's version is pinned."""
