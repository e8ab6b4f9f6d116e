"""Every spelling of a configuration, read into one frozen `ApiSpec`."""
