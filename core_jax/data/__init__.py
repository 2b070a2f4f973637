"""The input pipeline: from stored features and labels to batches on the devices."""
