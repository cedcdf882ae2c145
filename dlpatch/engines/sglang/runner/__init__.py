"""The parts of one step: its batch, its cache pages, its graphs and its sampling."""
