"""What is done to replies on their way to the mean. `uplink` has the steps in their order."""
