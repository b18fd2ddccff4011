"""Every change to a run or an attempt. No other package writes to those two tables.

A transition takes a set of runs, changes those that are in a state which it may leave, and appends to their
histories in the same transaction. Matching no row is an ordinary result. What should follow the commit, such
as waking a shard's launcher, is noted in `tx.effects`.

A run is always locked before its attempt, and runs are locked in the order of `seq`.
"""
