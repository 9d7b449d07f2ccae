"""Where job records are kept: SQLite for one machine, and Redis for several."""
