"""Decides what runs in each step, and which sequence holds which hot page. No tensors, I/O or clock."""
