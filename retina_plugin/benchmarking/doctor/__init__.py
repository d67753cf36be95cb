"""Testing a machine: are the fast paths right on it, and how fast are they?"""
