"""The audit: its attackers, the checks for masked gradients, and the report."""
