"""Making a parameter act as the whole tensor, although user code holds a shard or a gathered copy."""
