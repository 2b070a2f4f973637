"""Downloads web videos and their descriptions with yt-dlp, for `vidsift harvest`."""
