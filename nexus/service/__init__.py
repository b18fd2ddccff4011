"""What a request does: submit, report, cancel, retry, delete, explain, and read logs and results."""
