"""A complete running example, and the private servers that it shares with the tests."""
