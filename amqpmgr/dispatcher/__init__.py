"""The daemon, which keeps the actual processes in line with the wanted ones."""
