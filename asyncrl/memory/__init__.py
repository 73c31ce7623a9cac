"""Tensors and counters that several processes share."""
