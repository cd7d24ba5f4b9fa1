"""The paper's tables, rerun through the package's own training loop."""
