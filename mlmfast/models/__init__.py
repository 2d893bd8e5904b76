"""Packed encoders over the parameters and module trees of transformers' models: families, their engine, and loading.

Users' pickles name the modules at this level, so they stay here.
"""
