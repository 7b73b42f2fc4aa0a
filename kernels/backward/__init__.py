"""The backward pass of attention for Hopper, on dense and packed batches."""
