"""The binary channel, on which agents and ranks read what another node holds in its memory."""
