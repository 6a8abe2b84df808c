"""A miniature inference engine: a simulation, in which faults are real slips in the machinery.

It imports nothing from the detector and knows nothing of canaries. Start at `replica.py`.
"""
