"""What an engine's shim supplies: an `Engine` in its front end, and a `Model` in each of its workers."""
