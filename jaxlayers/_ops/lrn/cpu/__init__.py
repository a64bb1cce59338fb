"""The generated CPU kernel for LRN."""
