"""What runs inside a project's build. The launcher starts for each file, so these import little, and late."""
