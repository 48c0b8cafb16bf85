"""Puts the made-up framework's folder beside safelaunch's own, which is all that a new framework needs."""

import os

from safelaunch.handlers import integrations

integrations.__path__.append(os.path.join(os.path.dirname(__file__), "integrations"))
