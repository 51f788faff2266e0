"""The verifier and the simulator. They share no logic with what they check."""
