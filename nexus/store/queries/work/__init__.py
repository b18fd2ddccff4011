"""Queries that find what each controller has to do next. They change nothing."""
