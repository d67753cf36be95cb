"""From a batch of labelled images to what each anchor should predict, and on to the losses."""
