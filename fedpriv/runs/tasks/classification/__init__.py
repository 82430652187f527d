"""The task families for images and for characters."""
