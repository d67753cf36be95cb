"""Following objects from frame to frame, so that each is counted once."""
