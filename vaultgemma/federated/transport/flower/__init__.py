"""A federation across machines, on Flower. Read superlink.py, the server's end, and then relay.py, a silo's.

Both use parts of Flower that are not public, so setup.py insists on one release. Flower's public interface has only
apps that its own programs run, and those give up what a silo needs: `flower-supernode` runs code that the server
sends it, and `flower-superlink` takes code from whoever reaches its port.
"""
