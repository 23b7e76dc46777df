"""The survey: noting the calls that tests make into a package, and checking each compiled and exported."""
