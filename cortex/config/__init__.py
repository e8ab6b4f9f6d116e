"""Reads every kind of configuration into one frozen `ApiSpec`."""
