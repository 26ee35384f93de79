"""Models and filters that are built on the scans. It installs as the package scan_recipes."""
