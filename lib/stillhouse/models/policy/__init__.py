"""A model as a robot policy: slots for the state and the actions, and an expert that they pass through."""
