"""Tables and box files, as other tools write them."""
