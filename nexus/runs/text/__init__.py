"""How the output, failures, results and placement of runs are put into text."""
