"""`upstream port` changes the imports and nothing else."""

import ast
import os
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.errors import DataError
from megatron_npu.tools import cli
from megatron_npu.tools.upstream.port import plan_port, write_port

# `@` is `megatron` before and `megatron_npu` after; a line that ends in `GONE` is removed.
CASES = [
    "import @\n",
    "import os, @.core as mc, @.training  # from megatron import this\n",
    "from @ import core\nfrom @.core import (\n    mpu,  # megatron's\n    utils as megatron_utils,\n)\n",
    "from \\\n  @ . core import *\n",
    "import @.core\n\nname = 'é€𝄞'; size = @.core.mpu.get_data_parallel_rank()\nprint(f'{name} {@.core}')\n",
    "try:\n    import @.core\nexcept ImportError:\n    @ = None\n",
    "def local():\n    import @.core\n    return lambda: @.core\n\n\ndef other():\n    return megatron\n",
    "import @.core\n\n\ndef shadowed(megatron=@):\n    return [megatron for _ in megatron.x]\n",
    "import @.core\n\nx = [megatron for megatron in @.core.y]\ncall(megatron=@, a=b.megatron)\n",
    "import @\n\n\nclass A:\n    megatron = 1\n\n    def f(self):\n        return @.core\n",
    "def load():\n    global @\n    import @.core\n\n\ndef use():\n    return @.core\n",
    "import @.core as megatron\n\nmegatron.mpu\n",
    "import importlib\n\nimportlib.import_module('@.core')\nimport_module('.core', package=\"@\")\n__import__('@')\n",
    "import_module(f'@.core.{name}')\nimport_module('@.' + name)\nimport_module('@.core.{}'.format(name))\n",
    "if '@.core' in sys.modules:\n    sys.modules['@.core']\nModuleSpec(module=('@.core.utils', 'divide'))\n",
    "import megatron_foo, my.megatron\nfrom .megatron import x\nfrom verl.utils import megatron\n\nmegatron.y\n",
    "'''import megatron.core'''\n# import megatron\nbackend = 'megatron'\nimport_module('megatron_foo.core')\n",
    "import torch\nimport mindspeed.megatron_adaptor  # noqa GONE\nimport @\n",
    "if npu:\n    from mindspeed_llm import megatron_adaptor  # GONE\n    import @\n",
    "from mindspeed import (\n    megatron_adaptor,  # GONE\n    ops,\n)\n",
    "from mindspeed.megatron_adaptor import repatch\n\nrepatch({})\n",
    "\f\nimport @\n\fimport @.core",
]


def before(case):
    return case.replace("@", "megatron")


def after(case):
    return re.sub(r".*GONE\n", "", case).replace("@", "megatron_npu")


def port_bytes(folder, data):
    (path := folder / "user.py").write_bytes(data)
    write_port(port := plan_port(folder))
    assert not port.left and not plan_port(folder).changed
    return path.read_bytes()


@pytest.mark.parametrize("case", CASES)
def test_each_form_of_import(tmp_path, case):
    assert port_bytes(tmp_path, before(case).encode()).decode() == after(case)


@given(st.sampled_from(CASES), st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(["utf-8-sig", "gb18030"]))
def test_encodings_and_line_endings_are_kept(tmp_path_factory, case, ending, encoding):
    def saved(text):
        head = "# coding: gb18030\n" if encoding == "gb18030" else ""
        return f"{head}# 并行\n{text}".replace("\n", ending).encode(encoding)

    assert port_bytes(tmp_path_factory.mktemp("port"), saved(before(case))) == saved(after(case))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("try:\n    import A\nexcept ImportError:\n    pass\n", "try:\n    pass\nexcept ImportError:\n    pass\n"),
        ("if x:\n    import A\n    import A as b\n", "if x:\n    pass\n"),
        ("if x: import A\n", "if x: pass\n"),
        ("import os; import A; import re\n", "import os; pass; import re\n"),
        ("import A, os, A as b\n", "import os\n"),
    ],
)
def test_removing_the_adaptor_leaves_a_program(tmp_path, old, new):
    ported = port_bytes(tmp_path, old.replace("A", "mindspeed.megatron_adaptor").encode()).decode()
    assert ported == new and ast.parse(ported)


def test_the_command_shows_a_diff_lists_what_is_left_and_writes_only_when_told(tmp_path, capsys):
    program = """from megatron.core import mpu, no_such_name
from megatron.core.transformer.enums import AttnBackend
import megatron.legacy.model
import mindspeed.ops
mpu.get_data_parallel_rank(no_such_keyword=1), mpu.no_such_getter(), mpu.get_data_parallel_group().size
AttnBackend.flash.name, AttnBackend.no_such_member, no_such_name.x, "megatron.core.utils", torch.cuda.is_available()
"""
    (tmp_path / "train.py").write_text(program)
    (tmp_path / "train.py").chmod(0o751)
    (tmp_path / "old.py").write_text("import megatron\nprint 'two'\n")
    (tmp_path / "latin.py").write_bytes(b"import megatron\n\n# \xe9\n")
    untouched = [".git/a.py", "env/a.py", "Megatron-LM/megatron/core/parallel_state.py", "notes.txt"]
    for name in (*untouched, "env/pyvenv.cfg", "own/__init__.py", "own/megatron/core/parallel_state.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("import megatron\n")

    cli.main(["upstream", "port", str(tmp_path)])
    shown = capsys.readouterr().out.replace(f"{tmp_path}/", "")
    assert (tmp_path / "train.py").read_text() == program
    assert "+++ b/train.py\n" in shown and "\n+import megatron_npu.legacy.model\n" in shown
    assert re.findall(r"train.py:(\d): megatron\.(.*)", shown) == [
        ("1", "core.no_such_name"),
        ("3", "legacy.model"),
        ("5", "core.mpu.get_data_parallel_rank(no_such_keyword=)"),
        ("5", "core.mpu.no_such_getter"),
        ("6", "core.transformer.enums.AttnBackend.no_such_member"),
    ]
    for note in ("train.py:4: imports mindspeed.ops", "train.py:6: names CUDA", "'megatron.core.utils' was left"):
        assert note in shown
    assert "old.py: it does not parse: line 2" in shown and "latin.py: line 3 is not utf-8" in shown
    assert shown.endswith("3 of 5 Python files would change; --write changes them.\n")

    cli.main(["upstream", "port", str(tmp_path), "--write"])
    assert (tmp_path / "train.py").read_text().count("megatron_npu") == 3
    assert (tmp_path / "train.py").stat().st_mode & 0o777 == 0o751
    assert {(tmp_path / name).read_text() for name in untouched} == {"import megatron\n"}
    assert (tmp_path / "old.py").read_text() == "import megatron\nprint 'two'\n"
    assert len(plan_port(tmp_path).lacking) == 5 and not plan_port(tmp_path).changed


def test_a_file_that_cannot_be_written_changes_none(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / f"{name}.py").write_text("import megatron\n")
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != "b.py")
    with pytest.raises(DataError, match=r"b\.py: it is read-only"):
        write_port(plan_port(tmp_path))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["import megatron\n"] * 2


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="only root can give a file away")
def test_root_leaves_a_file_to_its_owner(tmp_path):
    (path := tmp_path / "user.py").touch()
    os.chown(path, 1234, 4321)
    assert port_bytes(tmp_path, b"import megatron\n") == b"import megatron_npu\n"
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 4321)


def test_megatron_itself_is_left_from_within_too(tmp_path, monkeypatch):
    (core := tmp_path / "megatron" / "core").mkdir(parents=True)
    (core / "parallel_state.py").write_text("import megatron\n")
    monkeypatch.chdir(core)
    port = plan_port(Path())
    assert not port.changed and "it is Megatron itself" in port.left[0]


def test_links_do_not_lead_out_of_the_project(tmp_path):
    (project := tmp_path / "project").mkdir()
    for path in (tmp_path / "outside.py", project / "inside.py"):
        path.write_text("import megatron\n")
        (project / f"to_{path.name}").symlink_to(path)
    write_port(port := plan_port(project))
    assert [path.name for path in port.changed] == ["inside.py"] and "to_outside.py: it links" in port.left[0]
    assert (project / "to_inside.py").is_symlink() and (tmp_path / "outside.py").read_text() == "import megatron\n"


@pytest.mark.parametrize(("name", "message"), [("absent", "does not exist"), (".", "holds no Python files")])
def test_a_wrong_folder_is_a_users_mistake(tmp_path, capsys, name, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["upstream", "port", str(tmp_path / name)])
    assert message in capsys.readouterr().err
