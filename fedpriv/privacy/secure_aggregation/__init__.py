"""Secure aggregation by two servers that do not collude. It has had no outside review.

A device masks its update with the stream of a fresh seed, and seals the seed to the *helper*. The
*server* adds up the masked updates, and the helper the masks. Each adds DP-FTRL's noise in full, so
the guarantee holds against either of them. Two data sets are neighbours when one device's data are
replaced by none.

Read in this order: `description`, `sealing`, `device`, `helper`, `server`. The order of the steps
within each matters. docs/secure-aggregation.md leads from each claim to its lines and its test.
"""
