"""The BentoML service, its REST interface and its page."""
