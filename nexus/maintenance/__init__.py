"""Background work that no run waits for: retention, webhooks, activity figures and audits."""
