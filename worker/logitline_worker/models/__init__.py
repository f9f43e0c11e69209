"""From a checkpoint to a graph: one file a family, built from shared blocks. Nothing here knows a device."""
