"""Who a round is drawn from, and how their replies are read."""
