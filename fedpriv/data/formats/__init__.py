"""One reader a file format. Each yields (author, text) rows and holds few of them at a time."""
