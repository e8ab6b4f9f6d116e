"""Reports requests and predictions to statsd and to Prometheus."""
