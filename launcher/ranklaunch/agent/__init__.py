"""What runs on a node: its agent, and a supervisor in each rank's actor. Start reading at `agent`.

It needs only the standard library and the psutil that Ray bundles, and knows nothing of Ray.
"""
