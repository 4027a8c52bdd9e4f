"""Reads what a script gives to `fit`: arrays, tf.data, a PyDataset, Grain or a generator."""
