"""`playout mouselab train`: the search for BMPS weights, and the tensor task for the other learners."""
