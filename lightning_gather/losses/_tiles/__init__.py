"""The logits of two matrices, one tile at a time. Nothing here knows of ranks or of a loss."""
