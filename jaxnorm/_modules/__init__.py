"""What the linen and NNX modules share, so that the two cannot drift apart."""
