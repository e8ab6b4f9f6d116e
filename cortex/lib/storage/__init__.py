"""Local and S3 storage, archives and the download cache."""
