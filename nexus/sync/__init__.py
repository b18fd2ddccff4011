"""Copying templates, workgroups, Secrets and ConfigMaps to the shards, and reporting on the copies."""
