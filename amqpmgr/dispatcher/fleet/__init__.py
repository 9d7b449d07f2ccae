"""What a dispatcher does as one node of a fleet."""
