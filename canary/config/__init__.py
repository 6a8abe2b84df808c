"""What users type: options, sizes and TOML files."""
