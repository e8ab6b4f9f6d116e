"""`/console`: a page that shows the API, and tries it."""
