"""Certified bounds: proofs that no change within a budget alters a decision."""
