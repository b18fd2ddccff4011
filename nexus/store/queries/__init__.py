"""Reading runs and what belongs to them. Nothing here changes a run or an attempt."""
