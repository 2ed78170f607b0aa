"""What all layers share: gradients, collectives and the way to a backend."""
