"""Finds video files and decodes them to the frames and times that a player shows."""
