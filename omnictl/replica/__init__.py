"""The server in an engine's front end: the gate, the update state machine, and the fan-out to workers."""
