"""What `status` says."""
