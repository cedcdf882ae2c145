"""The kits of tests in SGLang's wheel, for the server at SUITE_SERVER. `test_own_tests.py` runs this file."""

import json
import os
import unittest
from types import SimpleNamespace

from sglang.test.kits.basic_api_contract_kit import BasicAPIContractMixin
from sglang.test.kits.basic_decode_correctness_kit import BasicDecodeCorrectnessMixin
from sglang.test.kits.ebnf_constrained_kit import EBNFConstrainedMixin
from sglang.test.kits.json_constrained_kit import JSONConstrainedMixin
from sglang.test.kits.regex_constrained_kit import RegexConstrainedMixin


class TestKits(
    BasicAPIContractMixin,
    BasicDecodeCorrectnessMixin,
    EBNFConstrainedMixin,
    JSONConstrainedMixin,
    RegexConstrainedMixin,
    unittest.TestCase,
):
    base_url, model = json.loads(os.environ["SUITE_SERVER"])
    served_model_name = model
    # The kits ask only whether the server still runs, which the caller checks.
    process = SimpleNamespace(poll=lambda: None)
