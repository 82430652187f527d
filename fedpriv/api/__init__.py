"""What a Python caller or a notebook uses: `simulate`, `compare`, `load` and their results."""
