"""Instruments. They take callables and know no filter."""
