"""A user's script: asks for dlpatch in one of its ways, then runs an engine's offline API for the suite."""

import importlib
import sys

from tests.engines.harness.protocol import load_driver
from tests.engines.harness.running.processes import answer_calls


class Script:
    def start(self, engine, way_in, options):
        self.driver = load_driver(engine)
        # Not at the top of the file: spawned workers must get their patches from dlpatch, not from here.
        if way_in == "import":
            importlib.import_module("dlpatch")
        elif way_in == "apply":
            if self.driver.imports_unpatched:
                importlib.import_module(engine)
            importlib.import_module("dlpatch").apply(engine=engine)
        self.engine = self.driver.start(options)

    def generate(self, requests):
        return self.driver.generate(self.engine, requests)

    def run(self, function, arguments):
        return function(self.engine, *arguments)

    def stop(self):
        self.driver.stop(self.engine)


if __name__ == "__main__":
    answer_calls(sys.argv[-1], Script())
