"""How runs depend on each other: by coming after, descending from or reusing another run."""
