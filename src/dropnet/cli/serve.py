def serve() -> None:
    """Serve models over REST."""
