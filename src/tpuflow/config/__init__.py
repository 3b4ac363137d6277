"""Settings, their overrides, the hardware catalogue and what each platform offers."""
