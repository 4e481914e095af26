"""Writing and reading SPIR-V. Nothing in this package calls the driver."""
