"""Jobs whose files are whole pictures or videos, and not crops."""
