"""An adapter over the backward pass of the installed flash-attn-4, on Hopper."""
