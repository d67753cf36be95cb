"""Refusing settings and inputs that would give a wrong result, with a message that says why."""
