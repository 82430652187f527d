"""From files of text by author to a memory-mapped store of each user's words."""
