"""An owner has shards of an update's tensors. It checks them, and offers them to the workers."""
