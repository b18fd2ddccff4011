"""Finding out who a caller is, and what each route demands of callers."""
