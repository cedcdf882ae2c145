"""The recurrent ops. A program takes a whole chain of rows, and keeps its part of the state in registers."""
