"""The adapter that carries notifications between processes, as Celery tasks on Redis."""
