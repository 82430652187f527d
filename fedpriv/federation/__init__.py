"""Everything that touches Flower or Ray: the strategies, the client app and the grids."""
