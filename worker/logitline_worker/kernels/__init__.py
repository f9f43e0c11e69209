"""One kernel interface, and a back end for each kind of device."""
