"""How `/api/v1` shows runs and templates."""
