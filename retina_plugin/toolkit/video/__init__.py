"""Files of many frames, and following objects through them."""
