"""Transformer-XL language modelling on MindSpore."""
