"""Bridges to other libraries. Each loads its library when it is first used."""
