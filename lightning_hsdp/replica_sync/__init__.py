"""Our own ways for replicas to agree across a slow link."""
