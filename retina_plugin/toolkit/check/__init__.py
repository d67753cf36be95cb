"""Looking a data set over before training: counts, faults, and how well the anchors fit it."""
