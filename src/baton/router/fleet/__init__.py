"""The workers that the router knows: their health, their desired state, and how one is picked."""
