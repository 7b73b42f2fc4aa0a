"""The kernels as an attention implementation for Hugging Face Transformers."""
