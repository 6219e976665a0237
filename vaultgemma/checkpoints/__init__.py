"""The run folder, and its arrays in Orbax. Read `folder` first."""
