import sys
import types

# The front end of 0.4.4 imports one function from the server's utilities, and with it torch and triton.
# It only ends a local server, which these tests never start.
sys.modules["sglang.srt.utils"] = utilities = types.ModuleType("sglang.srt.utils")
utilities.kill_process_tree = None
