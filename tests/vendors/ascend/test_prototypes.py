"""The stand-in CANN has the prototypes and constants of the headers in torch_npu's wheel.

For each side, a C program prints how every argument and result is passed.
"""

import re
import subprocess
from pathlib import Path

import pytest

from dlpatch.vendors.ascend import installation, simulator

pytestmark = pytest.mark.vendor_library

SOURCES = Path(simulator.__file__).parent / "cann"
HEADERS = ["acl/acl.h", "acl/acl_op_compiler.h", "acl/acl_rt.h", "acl/acl_mdl.h", "hccl/hccl.h"]
# The wheel has no header for aclnn's kernels and descriptors, or for the profiler's hook.
UNDECLARED = re.compile(
    r"aclnn\w+|Msprof\w+|acl(Create|Destroy)(Tensor|TensorList|Scalar|ScalarList|\w+Array|AclOpExecutor)"
)
FUNCTION = re.compile(r"([\w *]+?)\b((?:acl|Hccl|Msprof)[A-Za-z]\w+) ?\(([^()]*)\) ?[;{]")
# Pointers to inputs, and to what is opaque on one side.
NOT_WRITTEN = re.compile(
    r"const |(void|Stream|Event|HcclRootInfo|HcclSendRecvItem|aclTensorDesc|aclDataBuffer"
    r"|aclrtStreamAttrValue) ?\* ?\w"
)
CONSTANTS = re.findall(r"\b(ACL_\w+) =", (SOURCES / "cann.h").read_text())


def preprocessed(source, *options):
    command = ["cc", "-E", "-P", "-x", "c", *options, "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout


def functions_in(text):
    """Returns the result and the parameters of each function that is declared or defined outside a block."""
    text = re.sub(r"__attribute__ ?\(\((?:[^()]|\([^()]*\))*\)\)|\bextern\b", "", " ".join(text.split()))
    return {
        name: (
            result.strip(),
            [each.strip() for each in parameters.split(",") if each.strip() not in ("", "void")],
        )
        for result, name, parameters in FUNCTION.findall(text)
        if result.strip() and "return" not in result
    }


def description_of(declaration):
    """Returns C that prints a value's kind and size, and the size of what a pointer lets the callee write."""
    if declaration in ("...", "void result"):
        return f'printf(" {declaration}");'
    name = re.findall(r"\w+", declaration)[-1]
    is_written = "*" in declaration and not NOT_WRITTEN.match(declaration)
    written = f"sizeof *{name}" if is_written else "(size_t)0"
    kind = f'__builtin_classify_type({name}) == __builtin_classify_type((void *)0) ? "pointer" : "value"'
    return f'{{ {declaration}; printf(" %s/%zu/%zu", {kind}, sizeof {name}, {written}); }}'


def described(text, names, constants, folder):
    lines, functions = (
        [f'printf("{name} %d\\n", (int)({value}));' for name, value in constants],
        functions_in(text),
    )
    for name in names:
        result, parameters = functions[name]
        lines += [f'printf("{name}");', *map(description_of, [f"{result} result", *parameters]), 'puts("");']
    program = "\n".join(
        [text, "int printf(const char *, ...), puts(const char *);", "int main(void) {", *lines, "}"]
    )
    command = ["cc", "-w", "-pthread", "-x", "c", "-o", folder / "describe", "-"]
    built = subprocess.run(command, input=program, capture_output=True, text=True, check=False)
    assert not built.returncode, built.stderr
    output = subprocess.check_output(folder / "describe", text=True)
    return {name: rest for name, *rest in map(str.split, output.splitlines())}


@pytest.fixture(scope="module")
def official():
    """Returns the headers as C, and the expression of each constant."""
    root = installation.torch_npu_folder() / "include"
    options = [f"-I{root / folder}" for folder in ("", "third_party/acl/inc", "third_party/hccl/inc")]
    includes = "".join(f"#include <{header}>\n" for header in HEADERS)
    text, values = preprocessed(f"{includes}CONSTANTS {'; '.join(CONSTANTS)}", *options).split("CONSTANTS ")
    # HCCL's headers are C++.
    text = text.replace("nullptr", "0")
    text = re.sub(r"const (?:uint32_t|int) (HCCL_\w+|\w+_LEN\w*) = (\w+);", r"enum { \1 = \2 };", text)
    text = re.sub(r"union (HcclConfigValue) (\{.*?\});", r"typedef union \2 \1;", text, flags=re.DOTALL)
    return text, list(zip(CONSTANTS, values.strip().split("; "), strict=True))


def differences(official, source, folder):
    ours = preprocessed(f"#define _DEFAULT_SOURCE\n{source}", f"-I{SOURCES}")
    names = [name for name in functions_in(ours) if not UNDECLARED.fullmatch(name)]
    assert len(names) > 80
    # An older wheel lacks the functions that its torch_npu does not call.
    declared = sorted(functions_in(official[0]).keys() & names)
    assert len(declared) > 0.9 * len(names), set(names) - set(declared)
    expected = described(official[0], declared, official[1], folder)
    found = described(ours, declared, zip(CONSTANTS, CONSTANTS, strict=True), folder)
    return {name: (found[name], expected[name]) for name in expected if found[name] != expected[name]}


def stand_in():
    return "\n".join(path.read_text() for path in sorted(SOURCES.glob("*.c")))


def test_they_agree(official, tmp_path):
    assert differences(official, stand_in(), tmp_path) == {}


def test_a_wrong_prototype_is_found(official, tmp_path):
    source = stand_in().replace("aclrtGetDeviceCount(uint32_t *", "aclrtGetDeviceCount(uint64_t *")
    source = source.replace("SUCCEEDS(aclrtResetDevice, int32_t device)", "SUCCEEDS(aclrtResetDevice, void)")
    assert set(differences(official, source, tmp_path)) == {"aclrtGetDeviceCount", "aclrtResetDevice"}
