"""The supervisor's parts: its exchanges with the server, its child process, and the run that it executes."""
