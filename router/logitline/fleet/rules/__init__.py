"""The fleet's pure logic, with no I/O or clock."""
