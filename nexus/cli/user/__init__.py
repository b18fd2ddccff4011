"""The commands with which a data scientist submits runs and reads their results."""
