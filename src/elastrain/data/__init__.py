"""Input pipelines whose batches any process can make: the cut, and the data workers."""
