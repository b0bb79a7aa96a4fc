"""Examples. As a package, it is found before any other package called `examples`."""
