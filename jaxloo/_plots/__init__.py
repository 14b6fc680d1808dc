"""The code behind `jaxloo.plot`."""
