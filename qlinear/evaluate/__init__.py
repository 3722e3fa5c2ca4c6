"""Accuracy runs on the lm-eval harness."""
