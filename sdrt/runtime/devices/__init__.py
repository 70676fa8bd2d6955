"""Devices: finding them, their memory, and the weights that they hold or stream."""
