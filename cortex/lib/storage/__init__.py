"""Local and remote storage, archives and the download cache."""
