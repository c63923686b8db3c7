"""Kernels for chains of connection-table layers, generated for each chain and vectorised across the batch.

A block is as many images as a vector has lanes. Every pixel of a block is one vector, so a layer with one
map fills the lanes as well as a wide one does, and a missing connection costs nothing.
"""
