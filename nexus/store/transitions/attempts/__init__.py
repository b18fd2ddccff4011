"""The transitions that open an attempt, follow its Job or its runner, and end it."""
