"""Harden image classifiers against adversarial examples and measure how much they withstand."""
