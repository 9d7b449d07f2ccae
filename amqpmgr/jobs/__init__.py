"""Job records: their states, their stores, and how the message of a job is published."""
