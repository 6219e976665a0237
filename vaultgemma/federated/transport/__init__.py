"""What a federation's server and silos say to each other, and how it gets there.

Read messages.py first. Between machines a message crosses the network to the silo's relay (flower/), and then a Unix
socket to its trainer (socket.py).
"""
