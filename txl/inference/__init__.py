"""Evaluating, scoring and generating with a trained model."""
