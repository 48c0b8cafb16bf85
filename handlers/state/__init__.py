"""The protected state as a whole, and the devices that it is on."""
