"""The server: its processes, network engines, routes and protocols."""
