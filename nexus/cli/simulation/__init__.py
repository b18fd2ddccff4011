"""The commands that simulate placement, or offer it to other schedulers."""
