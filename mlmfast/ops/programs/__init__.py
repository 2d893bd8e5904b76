"""Running a function of ops once on slots, and replaying the kernel calls that it made, forwards and backwards."""
