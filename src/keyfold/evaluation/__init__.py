"""The audit: its attackers, the checks that doubt them, and the report."""
