"""Figures, tables and the HTML page for finished or unfinished runs. Nothing here trains."""
