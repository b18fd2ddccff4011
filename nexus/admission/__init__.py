"""Which waiting runs start next, and where. Pure: a snapshot in, decisions and reasons out."""
