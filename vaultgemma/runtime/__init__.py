"""The process and its devices: the mesh, signals, logs, and text that is safe to show. Read `sharding` first."""
