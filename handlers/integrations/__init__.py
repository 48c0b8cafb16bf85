"""One folder for each framework, behind the interface in `safelaunch.frameworks`."""
