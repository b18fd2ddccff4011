"""Every change to a run or an attempt."""
