"""From ids to batches: streams, their segments, and what one training step reads."""
