"""All SQL, and the storage of large payloads and results.

A query is a function whose first argument is a `Transaction`; run it with `Database.read` or
`Database.write`. A write names the states that it may leave, and matching no row is an ordinary
result, so any write is safe to repeat.
"""
