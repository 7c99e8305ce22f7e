"""Attribute predictions and validation loss to training rows."""
