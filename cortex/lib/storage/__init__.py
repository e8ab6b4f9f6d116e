"""Storage on disk, in S3, on the web and in other services, and the cache of downloads from it."""
