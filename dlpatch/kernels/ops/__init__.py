"""The op contracts. A file holds an op whole: its spec, reference, tolerance and conformance cases.

Every subclass of `Op` that is defined in this folder or below it, and has a `name` of its own, is a contract.
Nothing else lists it, so a new op is one new file.
"""
