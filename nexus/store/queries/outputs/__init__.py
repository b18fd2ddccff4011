"""What a run's attempts leave behind: logs, progress reports, files, and the record of what ran."""
