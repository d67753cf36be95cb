"""Images that show none of the classes: learning from them, and counting false alarms."""
