"""What runs alongside training: guards, scores and plots."""
